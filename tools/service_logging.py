"""The log format of the long-running services."""

import logging


def configure_service_logging() -> None:
    """Add timestamps to log records, and enable the INFO level for Block-HFL's packages."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING, force=True)
    for package in ("edge_agent", "fog_gateway", "tools.site", "wire"):
        logging.getLogger(package).setLevel(logging.INFO)
