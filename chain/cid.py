"""Content identifiers, computed without an IPFS node.

They equal those of `ipfs add --cid-version=1 --raw-leaves --chunker=size-1048576`: one raw block
up to 1 MiB, and above that a balanced UnixFS tree of dag-pb nodes.
"""

import base64
import hashlib
import re
from typing import Annotated, NamedTuple

from msgspec import Meta

from chain.errors import RejectedError

Cid = str

CHUNK_BYTES = 1 << 20
LINKS_PER_NODE = 174

_RAW, _DAG_PB = 0x55, 0x70
_UNIXFS_FILE = 2
_CID_PATTERN = "baf(?:kr|yb)ei[a-h][a-z2-7]{51}"

# Field types for records. msgspec validates the patterns when it decodes.
CidField = Annotated[str, Meta(pattern=rf"\A{_CID_PATTERN}\Z")]
ParentField = Annotated[str, Meta(pattern=rf"\A(?:{_CID_PATTERN})?\Z")]


class _DagNode(NamedTuple):
    cid: bytes
    file_bytes: int
    tree_bytes: int


def compute_cid(data: bytes) -> Cid:
    view = memoryview(data)
    level = [_build_leaf(view[offset : offset + CHUNK_BYTES]) for offset in range(0, max(len(view), 1), CHUNK_BYTES)]
    while len(level) > 1:
        level = [
            _build_parent(level[offset : offset + LINKS_PER_NODE]) for offset in range(0, len(level), LINKS_PER_NODE)
        ]
    return "b" + base64.b32encode(level[0].cid).decode().rstrip("=").lower()


def validate_cid(cid: str) -> Cid:
    """Return `cid`, which is then safe in a path or URL. Raises RejectedError unless it has `compute_cid`'s format."""
    if not re.fullmatch(_CID_PATTERN, cid):
        raise RejectedError(f"{cid[:80]!r} is not a base32 CIDv1 of a SHA-256 hash.")
    return cid


def verify_content(cid: Cid, data: bytes, max_bytes: int) -> bytes:
    """Return `data`. Raises RejectedError if it exceeds `max_bytes` or does not hash to `cid`."""
    if len(data) > max_bytes:
        raise RejectedError(f"The content of {cid} exceeds the limit of {max_bytes:,} bytes.")
    if compute_cid(data) != cid:
        raise RejectedError(f"The content of {cid} has a hash mismatch: its source is corrupt or malicious.")
    return data


def _build_leaf(chunk: memoryview) -> _DagNode:
    return _DagNode(_compute_binary_cid(_RAW, chunk), len(chunk), len(chunk))


def _build_parent(children: list[_DagNode]) -> _DagNode:
    file_bytes = sum(child.file_bytes for child in children)
    links = (
        _encode_bytes_field(1, child.cid) + _encode_bytes_field(2, b"") + _encode_varint_field(3, child.tree_bytes)
        for child in children
    )
    block_sizes = b"".join(_encode_varint_field(4, child.file_bytes) for child in children)
    unixfs = _encode_varint_field(1, _UNIXFS_FILE) + _encode_varint_field(3, file_bytes) + block_sizes
    # dag-pb puts links (field 2) before data (field 1), which protobuf libraries do not.
    block = b"".join(_encode_bytes_field(2, link) for link in links) + _encode_bytes_field(1, unixfs)
    tree_bytes = len(block) + sum(child.tree_bytes for child in children)
    return _DagNode(_compute_binary_cid(_DAG_PB, block), file_bytes, tree_bytes)


def _compute_binary_cid(codec: int, block: bytes | memoryview) -> bytes:
    version, sha2_256, digest_bytes = 1, 0x12, 32
    return bytes([version, codec, sha2_256, digest_bytes]) + hashlib.sha256(block).digest()


def _encode_varint_field(field_number: int, value: int) -> bytes:
    return _encode_varint(field_number << 3) + _encode_varint(value)


def _encode_bytes_field(field_number: int, value: bytes) -> bytes:
    return _encode_varint(field_number << 3 | 2) + _encode_varint(len(value)) + value


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
