"""Fleet provisioning: the owner directory, the nodes' kits, and the records that the owner signs."""
