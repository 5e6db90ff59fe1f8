"""Format detection and gzip decompression for capture files."""

import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from models.errors import DataError

CHUNK_BYTES = 1 << 20

GZIP_MAGIC = b"\x1f\x8b"
PCAPNG_MAGIC = b"\n\r\r\n"
# Kuznetzov's modified pcap, which FRITZ!Box routers write, has 8 more bytes in each record header.
MODIFIED_PCAP_MAGICS = (b"\x34\xcd\xb2\xa1", b"\xa1\xb2\xcd\x34")
# Each value is the byte order and the timestamp ticks per second.
PCAP_FORMATS_BY_MAGIC = {
    b"\xd4\xc3\xb2\xa1": ("<", 10**6),
    b"\xa1\xb2\xc3\xd4": (">", 10**6),
    b"\x4d\x3c\xb2\xa1": ("<", 10**9),
    b"\xa1\xb2\x3c\x4d": (">", 10**9),
    MODIFIED_PCAP_MAGICS[0]: ("<", 10**6),
    MODIFIED_PCAP_MAGICS[1]: (">", 10**6),
}


def _peek_magic(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    prefix = b""
    while len(prefix) < 4 and (chunk := next(chunks, b"")):
        prefix += chunk
    return prefix[:4], chain([prefix], chunks)


def _decompress_gzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield data as it arrives, including all of a truncated stream, which the gzip module does not do."""
    decompressor = zlib.decompressobj(wbits=31)
    for chunk in chunks:
        while True:
            if decompressor.eof and chunk:
                decompressor = zlib.decompressobj(wbits=31)
            if decompressed := decompressor.decompress(chunk, CHUNK_BYTES):
                yield decompressed
            chunk = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            if not chunk and (decompressor.eof or not decompressed):
                break
    if not decompressor.eof:
        raise EOFError


def read_magic_and_chunks(stream: BinaryIO) -> tuple[bytes, Iterator[bytes]]:
    """Return the 4-byte magic and an iterator over all decompressed bytes. Bad gzip raises EOFError or zlib.error."""
    read_chunk = getattr(stream, "read1", stream.read)
    magic, chunks = _peek_magic(iter(lambda: read_chunk(CHUNK_BYTES), b""))
    return _peek_magic(_decompress_gzip(chunks)) if magic.startswith(GZIP_MAGIC) else (magic, chunks)


def make_format_error(source_name: str) -> DataError:
    return DataError(f"{source_name} is not a capture. Give a pcap or pcapng file, which may be gzipped.")


def is_capture_file(path: Path) -> bool:
    """Return whether `path` has a pcap or pcapng magic. A pipe gives False, since a read would consume its data."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            magic, _ = read_magic_and_chunks(stream)
    except OSError, EOFError, zlib.error:
        return False
    return magic == PCAPNG_MAGIC or magic in PCAP_FORMATS_BY_MAGIC
