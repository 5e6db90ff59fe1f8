import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from chain.cid import compute_cid
from chain.errors import ChainError, NotFoundError, RejectedError, UnreachableError
from chain.stores.store import DirectoryStore, open_store
from wire.storage.atomic_file import write_atomically


@pytest.mark.parametrize("data", [b"", b"model"])
def test_directory_store_round_trips(tmp_path, data):
    store = open_store(str(tmp_path / "new" / "blocks"))
    assert store.get_block(store.put_block(data), len(data)) == data


def test_missing_or_oversized_content_raises(tmp_path):
    store = DirectoryStore(tmp_path)
    with pytest.raises(NotFoundError):
        store.get_block(compute_cid(b"model"), 100)
    with pytest.raises(RejectedError, match="limit of 4 bytes"):
        store.get_block(store.put_block(b"model"), 4)


def test_corrupt_file_is_rejected_and_put_repairs_it(tmp_path):
    store = DirectoryStore(tmp_path)
    cid = store.put_block(b"model")
    (tmp_path / cid).write_bytes(b"modem")
    with pytest.raises(RejectedError, match="hash mismatch"):
        store.get_block(cid, 100)
    assert store.get_block(store.put_block(b"model"), 100) == b"model"


@pytest.mark.parametrize("name", ["", "../key", compute_cid(b"") + "\n", compute_cid(b"").upper()])
def test_invalid_cid_is_rejected(tmp_path, name):
    with pytest.raises(RejectedError, match="not a base32 CID"):
        DirectoryStore(tmp_path).get_block(name, 100)


def test_concurrent_writers_share_a_directory(tmp_path):
    def put_and_get(data):
        return DirectoryStore(tmp_path).get_block(DirectoryStore(tmp_path).put_block(data), len(data))

    contents = [bytes([index // 8]) * 200_000 for index in range(32)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(put_and_get, contents)) == contents
    assert len(list(tmp_path.iterdir())) == 4


def test_unusable_directory_raises_unreachable_error(tmp_path):
    (tmp_path / "file").touch()
    store = DirectoryStore(tmp_path / "file")
    for operation in (store.check_available, lambda: store.put_block(b"model")):
        with pytest.raises(UnreachableError, match="Cannot use the store"):
            operation()


@pytest.mark.parametrize("location", ["ipfs://node", "/ip4/127.0.0.1/tcp/0", "http://", "http://127.0.0.1:x"])
def test_invalid_url_is_not_treated_as_a_directory(location):
    with pytest.raises(ChainError, match="URL"):
        open_store(location)


def test_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "model", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "model", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
