"""The protocols (gRPC, MQTT, HTTP, TLS), and the settings, storage and service code that all nodes share."""
