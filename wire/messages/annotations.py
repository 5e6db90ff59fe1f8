"""Text from packets that accompanies a batch. It is evidence for the site's own alerts, and never a model input."""

from enum import IntEnum
from typing import Annotated

import msgspec
from msgspec import Meta

MAX_ANNOTATION_CHARACTERS = 512
MAX_BATCH_ANNOTATIONS = 4096


class AnnotationKind(IntEnum):
    DNS_NAME = 1  # the question name
    HTTP_REQUEST = 2  # the method and decoded path, and the part of the request that has attack tokens
    ICS_OPERATION = 3  # such as "Modbus function 6, unit 1, address 100"
    DHCP_HOST_NAME = 4  # "MAC NAME"
    DHCP_LEASE = 5  # "MAC ADDRESS SECONDS"
    MDNS_NAME = 6  # a name that the sender announces for its own address
    SHELL_COMMAND = 7  # the command names in a Telnet segment, without their arguments


class Annotation(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`kind` is an AnnotationKind. A reader ignores a kind that it does not know."""

    row: Annotated[int, Meta(ge=0)]
    kind: int
    text: Annotated[str, Meta(max_length=MAX_ANNOTATION_CHARACTERS)]
