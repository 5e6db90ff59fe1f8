"""The site's HTTP API and Prometheus metrics."""
