"""Encoding, screening and aggregation of model updates."""
