import fcntl

from msgspec.structs import replace

from chain.cid import compute_cid
from chain.stores.store import DirectoryStore
from fog_gateway.ledger.retention import BlockRetention
from tests.support import fixtures
from wire.storage.atomic_file import write_atomically

GENESIS = fixtures.make_parent_state().manifest


def test_only_expired_models_and_losing_proposals_are_pruned_across_restarts(tmp_path):
    store, certificates, committed_cids = DirectoryStore(tmp_path / "blocks"), [], set()
    untracked_cids = {store.put_block(fixtures.VALIDATION_SET.to_bytes()), store.put_block(b"untracked")}
    for round_number in range(1, 9):
        retention = BlockRetention(store, 2, tmp_path / "index")
        model = b"model %d" % min(round_number, 4)  # Rounds 5 to 8 are held.
        committed_manifest = replace(GENESIS, round=round_number, model=compute_cid(model))
        losing_manifest = replace(committed_manifest, correct=0, leader=fixtures.GATEWAY_KEYS[0].address)
        blocks = [committed_manifest.to_bytes(), *([model, losing_manifest.to_bytes()] if round_number <= 4 else [])]
        retention.track_blocks(blocks, round_number)
        for block in blocks:
            store.put_block(block)
        certificates.append(fixtures.make_certificate(committed_manifest.to_head(1), []))
        committed_cids.add(committed_manifest.cid)
        BlockRetention(store, 2, tmp_path / "index").prune_blocks(committed_manifest, certificates)
    assert {path.name for path in store.path.iterdir()} == untracked_cids | committed_cids | {compute_cid(b"model 4")}


def test_manifest_with_unknown_outcome_is_retained(tmp_path):
    store, signed_manifest = DirectoryStore(tmp_path), replace(GENESIS, round=1)
    retention = BlockRetention(store, 1, None)
    retention.track_blocks([signed_manifest.to_bytes(), b"input"], 1)
    store.put_block(signed_manifest.to_bytes())
    store.put_block(b"input")
    for round_number in (500, 502):
        retention.prune_blocks(replace(GENESIS, round=round_number), [])
    assert [path.name for path in tmp_path.iterdir()] == [signed_manifest.cid]


def test_orphaned_partial_file_is_removed_and_locked_one_is_retained(tmp_path):
    orphaned_path, locked_path, unrelated_path = (
        tmp_path / f".{name}.partial" for name in ("a.blockhfl", "b.blockhfl", "c")
    )
    for path in (orphaned_path, locked_path, unrelated_path):
        path.write_bytes(b"half")
    with locked_path.open() as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        write_atomically(tmp_path / "model", b"complete")
    assert set(tmp_path.iterdir()) == {locked_path, unrelated_path, tmp_path / "model"}
