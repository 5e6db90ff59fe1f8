"""Frame sources: capture files, pipes and live interfaces."""
