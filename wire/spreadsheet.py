"""Keeps text from users and packets from becoming a formula or a number in a spreadsheet."""

import re

TEXT_PREFIX = "'"  # marks a cell as text

# Printable ASCII that starts with a letter, or a sentence that starts with an IPv4 address.
_SAFE_TEXT_PATTERN = re.compile(r"([A-Za-z]|[0-9]+(\.[0-9]+){3} [a-z])[ -~]*")


def escape_cell(text: str) -> str:
    """Return `text`, after TEXT_PREFIX unless it is empty or can only be read as text."""
    return text if not text or _SAFE_TEXT_PATTERN.fullmatch(text) else TEXT_PREFIX + text
