"""An in-process MQTT broker and Ethereum chain, for demos and experiments."""
