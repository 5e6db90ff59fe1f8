import pytest

from tests.support import services


@pytest.fixture(scope="module")
def chain():
    with services.run_anvil() as url:
        yield url
