"""Settings files, their shared sections and their environment overrides."""
