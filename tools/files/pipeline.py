"""Overlapping of a file's reading with the scoring or writing of its previous chunk."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from models.errors import DataError


def map_in_background[Chunk, T](chunks: Iterable[Chunk], function: Callable[[Chunk], T]) -> Iterator[tuple[Chunk, T]]:
    """Yield (chunk, function(chunk)) in order, running `function` on a worker thread with one chunk of read-ahead.

    A DataError from `chunks` is raised after the results of all earlier chunks.
    """
    read_errors: list[DataError] = []

    def read_until_error() -> Iterator[Chunk]:
        try:
            yield from chunks
        except DataError as error:  # `Executor.map` would raise it at once, and discard the buffered chunk.
            read_errors.append(error)

    with ThreadPoolExecutor(1) as executor:
        yield from executor.map(lambda chunk: (chunk, function(chunk)), read_until_error(), buffersize=1)
    if read_errors:
        raise read_errors[0]
