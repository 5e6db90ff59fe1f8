"""The API client and text output of `blockhfl status`."""
