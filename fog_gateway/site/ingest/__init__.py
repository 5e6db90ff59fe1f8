"""Ingests alerts and device status messages from the site's MQTT broker."""
