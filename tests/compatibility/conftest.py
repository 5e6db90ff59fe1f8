import pytest

from tests.compatibility.fixtures import copy_fixture, serve_release_chain


@pytest.fixture
def owner_directory(tmp_path):
    return copy_fixture("owner", tmp_path)


@pytest.fixture(scope="module")
def chain_url():
    """A chain with the contract and the transactions of release 0.1.0. Tests must not write to it."""
    with serve_release_chain() as url:
        yield url
