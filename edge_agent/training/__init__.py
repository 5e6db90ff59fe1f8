"""Local training: when to train, and the process that does it."""
