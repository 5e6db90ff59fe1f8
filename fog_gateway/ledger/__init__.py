"""A gateway's access to the chain and the content store."""
