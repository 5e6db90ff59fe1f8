"""`blockhfl backup` and `blockhfl restore`: a node's whole directory as one ZIP file."""
