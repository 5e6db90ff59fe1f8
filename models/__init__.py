"""Machine learning: tables, features, networks, training, aggregation, scoring and export. No network I/O."""
