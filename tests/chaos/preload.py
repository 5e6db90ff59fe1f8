"""What the forkserver loads once, so that a node restarts in a fraction of a second."""

import io

import fog_gateway.membership.directory_sync
import fog_gateway.site.http.routes
import fog_gateway.site.http.server
import fog_gateway.site.service  # noqa: F401
from edge_agent.sensor.extractor import read_capture
from tests.chaos.traffic import build_scan

list(read_capture(io.BytesIO(build_scan(0).to_bytes())))
