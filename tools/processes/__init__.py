"""Child processes: the forkserver, the nodes that it starts, and their supervisor."""
