"""Receives, verifies and installs global models."""
