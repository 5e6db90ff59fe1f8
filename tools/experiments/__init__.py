"""The `federate`, `sweep` and `attacks` experiments."""
