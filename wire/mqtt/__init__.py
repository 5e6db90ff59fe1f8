"""The MQTT client connection and the topic names."""
