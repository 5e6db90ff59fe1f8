"""The SQLite history of a site's incidents, devices and rounds."""
