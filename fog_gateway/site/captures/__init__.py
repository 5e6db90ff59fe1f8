"""Each incident's packets, which the gateway requests from the sensor, stores and serves. They never leave the site."""
