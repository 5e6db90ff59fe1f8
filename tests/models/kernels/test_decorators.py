import os
import shutil
import subprocess
import sys

import grimp
import pytest

from models.kernels.decorators import list_kernel_sources
from tests.support.environment import REPOSITORY_ROOT

KERNEL_SOURCE = """
import numpy as np
from models.dimensions import FACTOR
from models.kernels.decorators import compile_kernel

@compile_kernel
def scale_first_item(arrays):
    return arrays[0][0] * FACTOR

print(scale_first_item((np.arange(7, 9),)), len(scale_first_item.stats.cache_hits))
"""


@pytest.fixture
def installation(tmp_path):
    """A source tree with the real decorators and one kernel, which imports a constant from another file."""
    root = tmp_path / "installation"
    (root / "models/kernels").mkdir(parents=True)
    (root / "edge_agent/sensor").mkdir(parents=True)
    shutil.copy(REPOSITORY_ROOT / "models/kernels/decorators.py", root / "models/kernels")
    (root / "models/__init__.py").touch()
    (root / "models/dimensions.py").write_text("FACTOR = 2")
    (root / "models/kernels/example.py").write_text(KERNEL_SOURCE)
    return root


def run_kernel(root):
    """Return the kernel's result and its number of cache hits, in a new process."""
    environment = os.environ | {"XDG_CACHE_HOME": str(root.parent / "cache"), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-B", "-c", "import models.kernels.example"]
    return tuple(map(int, subprocess.check_output(command, cwd=root, env=environment).split()))


def test_cache_is_invalidated_by_an_imported_constant_but_not_by_the_sensor(installation):
    assert run_kernel(installation) == (14, 0)
    (installation / "edge_agent/sensor/fields.py").write_text("FIELD_COUNT = 1")
    assert run_kernel(installation) == (14, 1)
    (installation / "models/dimensions.py").write_text("FACTOR = 3")
    assert run_kernel(installation) == (21, 0)


def test_unwritable_installation_uses_the_user_cache_directory(installation):
    # A file blocks the directory's creation even for root, which ignores permissions.
    (installation / "models/kernels/__pycache__").touch()
    assert run_kernel(installation) == (14, 0)
    assert run_kernel(installation) == (14, 1)


def test_cache_key_covers_every_module_that_a_kernel_imports():
    graph = grimp.build_graph("chain", "edge_agent", "fog_gateway", "models", "tools", "wire", cache_dir=None)
    kernel_modules = graph.find_modules_that_directly_import("models.kernels.decorators")
    assert {module.partition(".")[0] for module in kernel_modules} == {"models", "edge_agent"}
    for module in kernel_modules:
        hashed_modules = {
            ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts).removesuffix(".__init__")
            for path in list_kernel_sources(module.partition(".")[0])
        }
        assert {module, *graph.find_upstream_modules(module)} <= hashed_modules
