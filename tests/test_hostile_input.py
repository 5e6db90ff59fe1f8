"""For any input bytes, a decoder returns a value or raises one of EXPECTED_ERRORS."""

import json
import random
import subprocess
import sys

import msgspec
import pytest

from tests.support import hostile_input
from tests.support.environment import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

DECODERS = hostile_input.build_decoders()
TRIAL_COUNT = 1500
BOUNDARY_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    1e308,
    0.5,
    "",
    "x" * 5000,
    "\n\x1b",
    [],
    [[]],
    {},
    [0, 2**62],
    [1] * 99,
]
DTYPES = ["BOOL", "U8", "I8", "F8_E4M3", "F4", "I16", "F16", "BF16", "I32", "U32", "F32", "F64", "I64", "C64"]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(min(len(data), rng.choice([16, 1200, len(data)])) or 1)
        data[offset : offset + rng.choice([0, 1, 1, 1, 4, len(data)])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
    return bytes(data)


def mutate_value(value, rng):
    """Return `value` with one item, at any depth, replaced or deleted. JSON nested in a string is mutated too."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(mutate_value(json.loads(value), rng))
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(DTYPES if value in DTYPES else BOUNDARY_VALUES)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_value(value[key], rng)
    return value


def mutate_field(name, data, rng):
    if name in ("model", "update", "rows"):
        header, body = hostile_input.split_tensor_file(data)
        return hostile_input.build_tensor_file(mutate_value(header, rng), body)
    codec = msgspec.json if data.startswith(b"{") else msgspec.msgpack
    return codec.encode(mutate_value(codec.decode(data), rng))


@pytest.mark.parametrize("name", DECODERS)
def test_fuzzed_input_is_decoded_or_rejected(name):
    (decode, sample), rng, error_messages = DECODERS[name], random.Random(name), set()
    decode(sample)
    for _ in range(TRIAL_COUNT):
        for data in (mutate_bytes(sample, rng), mutate_field(name, sample, rng)):
            try:
                decode(data)
            except hostile_input.EXPECTED_ERRORS as error:
                error_messages.add(str(error))
    assert len(error_messages) > 10
    assert max(map(len, error_messages)) < 6000


def test_huge_and_expanding_input_is_rejected_under_a_memory_limit():
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.hostile_input"], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 25 * len(DECODERS)
