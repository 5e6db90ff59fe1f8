import json

import pytest

from edge_agent.status import encode_status
from tests.compatibility.fixtures import read_json
from wire.messages.status import StatusMessage


@pytest.mark.parametrize("role", ["agent", "sensor"])
def test_status_has_the_fields_of_release_0_1_0(role):
    expected_fields = read_json(f"mqtt/{role}_status.json").keys()
    assert json.loads(encode_status(StatusMessage(True, role))).keys() >= expected_fields
