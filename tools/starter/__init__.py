"""Builds the starter model from generated traffic."""
