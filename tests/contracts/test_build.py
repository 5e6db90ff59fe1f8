import pytest

from contracts import ARTIFACT_PATH
from contracts.build import build_artifact
from tests.support.environment import require_program

pytestmark = pytest.mark.slow


def test_artifact_matches_the_compiled_source():
    require_program("solcjs")
    assert ARTIFACT_PATH.read_text() == build_artifact(), "Run: python -m contracts.build"
