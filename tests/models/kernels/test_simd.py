import os
import subprocess
import sys

import pytest

from models.model import Model
from models.training.numba_trainer import train_update
from tests.support.environment import REPOSITORY_ROOT
from tests.support.networks import assert_weights_close, make_random_model, make_random_rows

TRAINING_SCRIPT = """
import sys
sys.modules["scipy"] = None
from models.kernels.simd import LANES
from models.training.numba_trainer import train_update
from tests.support.networks import make_random_model, make_random_rows
assert LANES == 16
rows = make_random_rows(45, class_count=40)
model = make_random_model("buckets", rows)
sys.stdout.buffer.write(model.apply_update(train_update(model, rows, 0)).to_bytes())
"""


@pytest.mark.slow
def test_generic_cpu_without_scipy_trains_the_same_update():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    result = subprocess.run(
        [sys.executable, "-c", TRAINING_SCRIPT], cwd=REPOSITORY_ROOT, env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    rows = make_random_rows(45, class_count=40)
    model = make_random_model("buckets", rows)
    assert_weights_close(
        Model.from_bytes(result.stdout).weights, model.apply_update(train_update(model, rows, 0)).weights, atol=1e-4
    )
