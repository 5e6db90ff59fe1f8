from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class View(_message.Message):
    __slots__ = ("certificate", "roster", "accepting", "open", "newest_roster")
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    ACCEPTING_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    NEWEST_ROSTER_FIELD_NUMBER: _ClassVar[int]
    certificate: bytes
    roster: bytes
    accepting: bool
    open: bool
    newest_roster: bytes
    def __init__(self, certificate: _Optional[bytes] = ..., roster: _Optional[bytes] = ..., accepting: _Optional[bool] = ..., open: _Optional[bool] = ..., newest_roster: _Optional[bytes] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("round", "parent", "data")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    round: int
    parent: str
    data: bytes
    def __init__(self, round: _Optional[int] = ..., parent: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("cid",)
    CID_FIELD_NUMBER: _ClassVar[int]
    cid: str
    def __init__(self, cid: _Optional[str] = ...) -> None: ...

class Content(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Received(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("time",)
    TIME_FIELD_NUMBER: _ClassVar[int]
    time: float
    def __init__(self, time: _Optional[float] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("serial", "data")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    serial: int
    data: bytes
    def __init__(self, serial: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class SummaryRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SiteSummary(_message.Message):
    __slots__ = ("round", "detection", "learning", "counts")
    class Health(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[SiteSummary.Health]
        OK: _ClassVar[SiteSummary.Health]
        STARTING: _ClassVar[SiteSummary.Health]
        DEGRADED: _ClassVar[SiteSummary.Health]
        FAILED: _ClassVar[SiteSummary.Health]
        OFF: _ClassVar[SiteSummary.Health]
    UNKNOWN: SiteSummary.Health
    OK: SiteSummary.Health
    STARTING: SiteSummary.Health
    DEGRADED: SiteSummary.Health
    FAILED: SiteSummary.Health
    OFF: SiteSummary.Health
    class Counts(_message.Message):
        __slots__ = ("devices", "devices_online", "unjudged", "active", "by_class")
        class ByClassEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        DEVICES_ONLINE_FIELD_NUMBER: _ClassVar[int]
        UNJUDGED_FIELD_NUMBER: _ClassVar[int]
        ACTIVE_FIELD_NUMBER: _ClassVar[int]
        BY_CLASS_FIELD_NUMBER: _ClassVar[int]
        devices: int
        devices_online: int
        unjudged: int
        active: int
        by_class: _containers.ScalarMap[str, int]
        def __init__(self, devices: _Optional[int] = ..., devices_online: _Optional[int] = ..., unjudged: _Optional[int] = ..., active: _Optional[int] = ..., by_class: _Optional[_Mapping[str, int]] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    DETECTION_FIELD_NUMBER: _ClassVar[int]
    LEARNING_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    round: int
    detection: SiteSummary.Health
    learning: SiteSummary.Health
    counts: SiteSummary.Counts
    def __init__(self, round: _Optional[int] = ..., detection: _Optional[_Union[SiteSummary.Health, str]] = ..., learning: _Optional[_Union[SiteSummary.Health, str]] = ..., counts: _Optional[_Union[SiteSummary.Counts, _Mapping]] = ...) -> None: ...
