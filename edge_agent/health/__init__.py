"""Liveness, readiness and metrics of an agent or a sensor."""
