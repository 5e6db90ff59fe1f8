"""The round protocol as a state machine with no I/O."""
