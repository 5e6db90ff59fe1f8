"""A gateway's site monitoring: MQTT ingest, the history database, the HTTP API and the dashboard."""
