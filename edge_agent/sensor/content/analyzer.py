"""Runs the content kernels on each block of one packet stream."""

from edge_agent.sensor.content.annotation_log import create_annotation_log
from edge_agent.sensor.content.annotation_text import drain_annotations
from edge_agent.sensor.content.dhcp import analyze_dhcp
from edge_agent.sensor.content.dns import analyze_dns, create_dns_state
from edge_agent.sensor.content.http import analyze_http, create_http_state
from edge_agent.sensor.content.industrial import analyze_industrial
from edge_agent.sensor.content.parsed_block import ParsedBlock
from edge_agent.sensor.content.rule_matcher import create_matcher_state
from edge_agent.sensor.content.telnet import analyze_telnet, create_telnet_table
from wire.messages.annotations import Annotation


class ContentAnalyzer:
    def __init__(self) -> None:
        self._dns_state, self._http_state = create_dns_state(), create_http_state()
        self._telnet_sessions = create_telnet_table()
        self._matcher, self._log = create_matcher_state(), create_annotation_log()

    def analyze_block(self, block: ParsedBlock) -> list[Annotation]:
        """Fill the content columns and details of `block`, and return its annotations in row order."""
        # The rarest evidence comes first, in case the log fills.
        analyze_dhcp(block, self._log)
        analyze_telnet(block, self._telnet_sessions, self._matcher, self._log)
        analyze_industrial(block, self._log)
        analyze_http(block, self._http_state, self._matcher, self._log)
        analyze_dns(block, self._dns_state, self._log)
        return drain_annotations(self._log)
