"""Headers of Zeek logs and ARFF files, whose rows are delimited text."""

import re
from dataclasses import dataclass

_ARFF_ATTRIBUTE_PATTERN = re.compile(r"""\s*@attribute\s+(?:'([^']*)'|"([^"]*)"|(\S+))""", re.IGNORECASE)
_IOT23_SEPARATOR = "   "  # IoT-23 appends its two label columns with spaces


@dataclass(frozen=True)
class DeclaredHeader:
    names: tuple[str, ...]
    delimiter: str
    line_count: int
    replacements: tuple[tuple[str, str], ...]  # (old, new) pairs that convert the rows to CSV


def parse_declared_header(lines: list[str]) -> DeclaredHeader | None:
    """Return the header in a file's first `lines`, or None if it is neither a Zeek log nor an ARFF file."""
    attribute_names = []
    for line_count, line in enumerate(lines, 1):
        if line.startswith("#fields\t"):
            names = line.strip().replace(_IOT23_SEPARATOR, "\t").split("\t")[1:]
            separators = ((_IOT23_SEPARATOR, "\t"),) if _IOT23_SEPARATOR in line else ()
            # Zeek does not quote cells, so a double quote must not open one.
            return DeclaredHeader(tuple(names), "\t", line_count, (('"', "\u201d"), *separators))
        if match := _ARFF_ATTRIBUTE_PATTERN.match(line):
            attribute_names.append("".join(match.groups("")))
        elif attribute_names and line.strip().lower() == "@data":
            return DeclaredHeader(tuple(attribute_names), ",", line_count, (("'", '"'), (', "', ',"'), ("\n%", "\n#")))
    return None
