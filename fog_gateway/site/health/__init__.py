"""Decides whether a site detects and learns, and names the broken link if it does not."""
