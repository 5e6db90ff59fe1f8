"""A small file system that a test can fill."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.environment import require_program, skip_or_fail


@contextmanager
def mount_small_tmpfs(directory):
    directory.mkdir()
    if sys.platform != "linux" or os.geteuid() != 0:
        skip_or_fail("needs root on Linux, to mount a tmpfs")
    mount = subprocess.run([require_program("mount"), "-t", "tmpfs", "-o", "size=16m", "tmpfs", directory], check=False)
    if mount.returncode:
        skip_or_fail("needs the right to mount a tmpfs")
    try:
        yield directory
    finally:
        subprocess.run([require_program("umount"), "--lazy", directory], check=True)


def fill_disk(directory):
    """Fill the file system of `mount_small_tmpfs`, and return the path of the file that does."""
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (directory / "filler").write_bytes(bytes(17 << 20))
    return directory / "filler"
