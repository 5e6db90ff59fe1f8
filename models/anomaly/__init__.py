"""Anomaly detection against a baseline of clean traffic."""
