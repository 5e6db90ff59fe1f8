import itertools
import random

import pytest

from chain import cid as cids
from chain.cid import CHUNK_BYTES, compute_cid
from chain.errors import NotFoundError, RejectedError, UnreachableError
from chain.stores.kubo import KuboStore
from chain.stores.store import open_store
from tests.support.services import run_ipfs_command, run_kubo
from tests.support.stub_http_server import generate_slow_chunks, reserve_closed_port, run_stub_server

ADD_COMMAND = ("add", "--only-hash", "-Q", "--cid-version=1", "--raw-leaves", "--chunker=size-1048576")


@pytest.fixture(scope="module")
def repository_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ipfs")


@pytest.fixture(scope="module")
def kubo_url(repository_directory):
    with run_kubo(repository_directory) as kubo_url:
        yield kubo_url


@pytest.mark.parametrize("byte_count", [0, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES])
def test_cid_matches_kubo_and_content_round_trips(kubo_url, repository_directory, byte_count):
    data, store = random.Random(byte_count).randbytes(byte_count), open_store(kubo_url)
    store.check_available()
    cid = store.put_block(data)
    assert (
        cid
        == compute_cid(data)
        == run_ipfs_command(repository_directory, *ADD_COMMAND, stdin_data=data).decode().strip()
    )
    assert run_ipfs_command(repository_directory, "cat", cid) == store.get_block(cid, byte_count) == data
    assert cid in run_ipfs_command(repository_directory, "pin", "ls", "--type=recursive").decode()


@pytest.mark.parametrize("chunk_count", [174, 175, 349])
def test_cid_of_a_deeper_tree_matches_kubo(kubo_url, repository_directory, monkeypatch, chunk_count):
    """Small chunks produce the tree shape of a file of over 174 MiB."""
    monkeypatch.setattr(cids, "CHUNK_BYTES", 64)
    data = random.Random(0).randbytes(64 * chunk_count)
    assert (
        compute_cid(data)
        == run_ipfs_command(repository_directory, *ADD_COMMAND[:-1], "--chunker=size-64", stdin_data=data)
        .decode()
        .strip()
    )


def test_missing_or_oversized_content_raises(kubo_url):
    with pytest.raises(NotFoundError, match="did not find"):
        KuboStore(kubo_url, timeout_seconds=0.2).get_block(compute_cid(b"never put"), 100)
    with pytest.raises(RejectedError, match="limit"):
        KuboStore(kubo_url).get_block(KuboStore(kubo_url).put_block(b"model"), 4)


def test_proxy_is_not_used_for_loopback(kubo_url, monkeypatch):
    with run_stub_server(list, status=502) as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert KuboStore(kubo_url).put_block(b"model") == compute_cid(b"model")


def test_unreachable_kubo_error_omits_credentials():
    with (
        reserve_closed_port() as port,
        pytest.raises(UnreachableError, match=f"127.0.0.1:{port} .*ipfs daemon") as error_info,
    ):
        KuboStore(f"http://me:secret@127.0.0.1:{port}/secret").check_available()
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("generate_chunks", "error", "message"),
    [
        pytest.param(lambda: [b"modem"], RejectedError, "hash mismatch", id="wrong bytes"),
        pytest.param(lambda: itertools.repeat(bytes(4096)), RejectedError, "limit", id="endless data"),
        pytest.param(generate_slow_chunks, UnreachableError, "took more than", id="slow retrieval"),
    ],
)
def test_faulty_source_is_rejected(generate_chunks, error, message):
    with run_stub_server(generate_chunks) as kubo_url, pytest.raises(error, match=message):
        KuboStore(kubo_url, timeout_seconds=0.1).get_block(compute_cid(b"model"), 100_000)


def test_mismatched_cid_from_kubo_is_rejected():
    with (
        run_stub_server(lambda: [b'{"Hash": "QmOther"}']) as kubo_url,
        pytest.raises(RejectedError, match="Import section"),
    ):
        KuboStore(kubo_url).put_block(b"model")


@pytest.mark.parametrize("status", [200, 404])
def test_non_kubo_server_is_reported_unreachable(status):
    with run_stub_server(lambda: [b"<html>"], status) as kubo_url, pytest.raises(UnreachableError, match="RPC port"):
        KuboStore(kubo_url).check_available()


@pytest.mark.parametrize("chunk_index", [0, 1])
def test_partly_stored_file_is_reported_as_missing(kubo_url, repository_directory, chunk_index):
    data = random.Random(f"partial {chunk_index}").randbytes(2 * CHUNK_BYTES + 1)
    store = KuboStore(kubo_url)
    cid = store.put_block(data)
    store.remove_block(cid)
    run_ipfs_command(repository_directory, "block", "rm", compute_cid(data[chunk_index * CHUNK_BYTES :][:CHUNK_BYTES]))
    with pytest.raises(NotFoundError, match="Check its peers"):
        KuboStore(kubo_url, timeout_seconds=1).get_block(cid, len(data))
