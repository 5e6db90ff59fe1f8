"""The state of an agent's labels and mute rules, as its status reports them to the site's gateway."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from wire.messages.verdicts import MAX_DETAIL_CHARACTERS

# `attack` and `false-alarm` teach the fleet. The other kinds never leave the site.
LabelKind = Literal["attack", "false-alarm", "exception", "baseline-entry", "clean", "baseline", "mute"]
# A label that teaches the fleet is `pending`, `learnt` or `rejected`. A local one is `active` or `expired`.
LabelState = Literal["pending", "learnt", "rejected", "active", "expired"]

MAX_REPORTED_LABELS = 2000  # the newest of one agent

_Text = Annotated[str, Meta(max_length=MAX_DETAIL_CHARACTERS)]
_Count = Annotated[int, Meta(ge=0, le=1 << 62)]


class LabelReport(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: _Count | None = None  # None for a mute rule
    kind: LabelKind
    attack: _Text | None = msgspec.field(name="class", default=None)
    subject: _Text
    incident: _Text | None = None
    rows: _Count = 0
    outcome: LabelState
    round: _Count | None = None
    recall: Annotated[float, Meta(ge=0, le=1)] | None = None
    detail: _Text = ""
    rule: _Text | None = None  # describes the rows whose alerts it suppresses
    matches: _Count | None = None  # the number of suppressed rows
    expires: Annotated[float, Meta(ge=0, le=1e11)] | None = None  # Unix seconds
    # A list that is too long for one status is sent in pages, each of which replaces one range of ids.
    follows: _Count | None = None  # in the first report of a later page: the last id of the page before it
    continues: bool = False  # in the last report of a page: a page of older labels follows
