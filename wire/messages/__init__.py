"""Schemas and codecs of MQTT payloads and stdout events."""
