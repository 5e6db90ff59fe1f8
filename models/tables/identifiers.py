"""Detection of time and address columns, which identify a recording and not an attack."""

import re

import numpy as np

from models.tables import cells
from models.tables.reader import TableBatch

MAX_SAMPLE_CELLS = 200
TIME_REASON = "a date or a time"
ADDRESS_REASON = "an address"

_TIME_NAME_PATTERN = re.compile(r"(frame|flow)?(ts|date|datetime|timestamp|[sl]?time|(start|end)time|timerelative)")
_EPOCH_NAME_PATTERN = re.compile(r"time|date|epoch|start|end|first|last|seen")
_ADDRESS_NAME_PATTERN = re.compile(
    r"(ipv[46])?(s|d|src|dst|source|dest|destination)(ip|mac|addr|address|ipaddr|ipaddress)|(ip|ipv6|eth)(src|dst)"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"\d\d?:\d\d(:\d\d)?([.,]\d+)?"
_DATE = (
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d{{2,4}}|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- /]{_MONTH}[- /,]+\d{{2,4}}|{_MONTH} +\d\d?(,? \d{{4}})?"
)
_IPV4 = r"(\d{1,3}\.){3}\d{1,3}"
_VALUE_PATTERNS = {
    ADDRESS_REASON: re.compile(
        rf"{_IPV4}([-:/,].*)?|([0-9a-f]{{2}}[-:]){{5}}[0-9a-f]{{2}}|([0-9a-f]{{1,4}}:){{7}}[0-9a-f]{{1,4}}"
        rf"|[0-9a-f:]*::[0-9a-f:.]*"
    ),
    TIME_REASON: re.compile(rf"([a-z]{{3,9}},? )?({_DATE})([ t,]+{_CLOCK}.*)?|(\d{{4}} )?{_CLOCK}( ?[ap]m)?"),
}
_EPOCH_SECONDS_RANGE = (9e8, 4e9)  # the years 1998 to 2096


def find_identifier_reason(batch: TableBatch, name: str) -> str | None:
    """Return TIME_REASON or ADDRESS_REASON if the column's name or most of its cells show one, otherwise None."""
    compact_name = re.sub(r"[\W_]", "", name)
    if _TIME_NAME_PATTERN.fullmatch(compact_name):
        return TIME_REASON
    if _ADDRESS_NAME_PATTERN.fullmatch(compact_name):
        return ADDRESS_REASON
    values = cells.convert_keywords_to_numbers(batch.parse_column(name))
    present_indices = np.flatnonzero(values)
    sample_indices = present_indices[:: len(present_indices) // MAX_SAMPLE_CELLS + 1]
    if cells.has_text(values):
        texts, inverse_indices = batch.dictionary_encode(name)
        sample = [texts[index].strip().lower() for index in inverse_indices[sample_indices]]
        for reason, pattern in _VALUE_PATTERNS.items():
            if 2 * sum(bool(pattern.fullmatch(text[:100])) for text in sample) > len(sample):
                return reason
    elif len(sample_indices) and _EPOCH_NAME_PATTERN.search(compact_name):
        low, high = _EPOCH_SECONDS_RANGE
        minimum, maximum = values[present_indices].min(), values[present_indices].max()
        if any(low * scale < minimum and maximum < high * scale for scale in (1, 1e3, 1e6, 1e9)):
            return TIME_REASON
    return None
