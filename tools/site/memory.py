"""Keeps the resident memory of a long-running site near what it uses. It has no effect without glibc."""

import ctypes
import os
import platform

RELEASE_INTERVAL_SECONDS = 1

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
# By default each of a site's threads gets an arena, and both thresholds rise with the largest block ever freed.
_ALLOCATOR_OPTIONS = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 1 << 20, _M_TRIM_THRESHOLD: 8 << 20}

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_allocator() -> None:
    """Call it before NumPy is imported, and before the services' threads start."""
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")  # A huge page makes 2 MB of a sparse table resident.
    if _glibc:
        for option, value in _ALLOCATOR_OPTIONS.items():
            _glibc.mallopt(option, value)


def release_free_memory() -> None:
    """Return the heap's free pages to the system."""
    if _glibc:
        _glibc.malloc_trim(0)
