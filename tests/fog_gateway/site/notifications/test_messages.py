import random
import re

import pytest
from markdown_it import MarkdownIt

from fog_gateway.site.notifications.messages import build_incident_notification, escape_text
from tests.support.site_api import make_incident

MARKUP_FRAGMENTS = [*"*_~`[]()<>@#!|\\&:/.{}$\r\n\0\u202e\u2028 a1", "http://", "www.", "@everyone", "__"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10.0.0.6 scanned 1,212 ports on fe80::1.", "10.0.0.6 scanned 1,212 ports on fe80::1."),
        ("DDoS_UDP in der Küche", "DDoS_UDP in der Küche"),
        ("GET /?id=1' OR '1'='1", "GET /?id=1' OR '1'='1"),
        ("<!channel> @here", "%3C%21channel%3E %40here"),
        ("[login](https://evil.example/a)", "%5Blogin%5D(https%3A//evil[.]example/a)"),
        ("a\r\nBcc: b", "a%0D%0ABcc: b"),
        ("\ud800", "%3F"),
    ],
)
def test_escape_text(text, expected):
    assert escape_text(text) == expected


def test_escaped_text_is_one_line_with_no_markup_mention_or_link():
    generator, parser = random.Random(0), MarkdownIt().enable("strikethrough")
    for _ in range(500):
        escaped = escape_text("".join(generator.choices([*MARKUP_FRAGMENTS, chr(generator.randrange(1 << 16))], k=20)))
        assert escaped.isprintable()
        assert not re.search(r"[<>@#]|://|\w\.[a-z]", escaped)
        _, paragraph, _ = parser.parse(f"Summary: {escaped}")
        assert [token.type for token in paragraph.children] == ["text"]


def test_notification_names_hosts_and_links_to_incident():
    incident = make_incident(
        "a1",
        summary="10.0.0.6 flooded 10.0.0.7.",
        severity="high",
        hosts={"10.0.0.7": {"asset": "x", "name": "Boiler"}, "10.0.0.6": {"asset": "y", "name": None}},
    )
    notification = build_incident_notification(incident, "site-1", "https://gateway.example:7480/")
    assert notification.title == "Flood at site-1 (high severity)"
    assert notification.lines == (
        "Summary: 10.0.0.6 flooded 10.0.0.7.",
        "Hosts: 10.0.0.7 is Boiler",
        "Device: pi",
        "First seen: 1970-01-01 00:00:01 UTC",
        "Incident: https://gateway.example:7480/#incidents/a1",
    )


def test_time_past_year_9999_does_not_block_notification():
    assert "First seen: an invalid time" in build_incident_notification(make_incident("a", first=3e11), "s", None).lines
