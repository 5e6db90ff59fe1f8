"""Signed records: rosters, manifests and certificates."""
