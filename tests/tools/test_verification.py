import dataclasses
import shutil
from contextlib import ExitStack

import msgspec
import pytest
from msgspec.structs import replace

from chain.cid import compute_cid
from chain.ethereum.registry import fund_accounts
from chain.records.certificate import Certificate
from chain.records.manifest import Manifest
from chain.records.roster import Roster
from chain.stores.store import DirectoryStore
from fog_gateway.ledger.block_store import BlockCache, BlockWriter
from fog_gateway.ledger.chain_follower import ChainFollower
from fog_gateway.rounds.validator import RoundValidator
from tests.support import fixtures
from tests.support.command import run_command, run_failing_command
from tests.support.signed_records import ATTACKER_KEY, SUCCESSOR_KEY, make_rotated_roster
from tools.errors import RunError
from tools.experiments.run_directory import FederationRecord, RunArchive
from tools.federation.bootstrap import ExternalServices, create_federation
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.multiprocess import NO_TIMEOUTS
from tools.federation.provisioning import NodeProvisioner
from tools.fleet.publish import publish_model
from tools.report.run_report import write_json
from tools.verification import ChainSource, RunDirectorySource, verify_rounds
from wire.settings import loader

pytestmark = pytest.mark.slow


def sign_head(federation, head):
    digest = head.compute_digest(federation.registry.anchor)
    return Certificate.from_signatures(
        head, {key.address: key.sign_digest(digest) for key in [*federation.gateway_keys.values()][:2]}
    )


def commit_round(federation, forge=lambda manifest: manifest):
    follower, keys = (
        ChainFollower(federation.registry, BlockCache(federation.store, ())),
        [*federation.gateway_keys.values()][:2],
    )
    parent_state = follower.refresh_parent_state()
    validator = RoundValidator(parent_state)
    inputs = [
        validator.build_input(key, {"a": fixtures.train_update(parent_state.model, 2 * validator.round_number + index)})
        for index, key in enumerate(keys)
    ]
    outcome = validator.build_proposal(keys[0].address, inputs)
    outcome = dataclasses.replace(outcome, manifest=forge(outcome.manifest))
    BlockWriter(federation.store).store_blocks(outcome.blocks)
    federation.registry.commit_certificate(
        sign_head(federation, outcome.manifest.to_head(parent_state.current_roster.epoch)), keys[0]
    )


def create_test_federation():
    return create_federation(
        prepare_experiment(fixtures.make_rows(300), ExperimentPlan(agents=3, gateways=3)), ExternalServices()
    )


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    """A run of rounds 0 to 3, in which the owner published round 2."""
    with create_test_federation() as federation:
        experiment, directory = federation.experiment, tmp_path_factory.mktemp("run")
        commit_round(federation)
        publish_model(
            federation.registry, federation.store, federation.owner_key, experiment.genesis, fixtures.VALIDATION_SET
        )
        commit_round(federation)
        shutil.copy(
            RunArchive(directory, federation).archive_through_round(3).model_path, directory / "model.safetensors"
        )
        yield federation, directory


class RunDirectoryEditor:
    def __init__(self, federation, directory):
        self.federation, self.directory = federation, directory

    def read_certificate(self, round_number):
        return msgspec.json.decode((self.directory / f"rounds/{round_number}.json").read_bytes(), type=Certificate)

    def read_manifest(self, round_number):
        return Manifest.from_bytes(self.get_block_path(self.read_certificate(round_number).head.manifest).read_bytes())

    def get_block_path(self, cid):
        return self.directory / "blocks" / cid

    def write_certificate(self, round_number, certificate):
        write_json(self.directory / f"rounds/{round_number}.json", certificate)

    def resign_manifest(self, round_number, **changes):
        """Change a manifest and sign it again, as a dishonest quorum could."""
        manifest = replace(self.read_manifest(round_number), **changes)
        self.get_block_path(manifest.cid).write_bytes(manifest.to_bytes())
        shutil.copy(self.get_block_path(manifest.model), self.directory / f"rounds/{round_number}.safetensors")
        self.write_certificate(round_number, sign_head(self.federation, manifest.to_head(1)))

    def replace_roster(self, **changes):
        registry = self.federation.registry
        federation_record = FederationRecord(registry.anchor, (replace(registry.get_roster(), **changes),))
        write_json(self.directory / "federation.json", federation_record)


@pytest.fixture
def run(original_run, tmp_path):
    return RunDirectoryEditor(original_run[0], shutil.copytree(original_run[1], tmp_path / "run"))


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def forge_input_signature(run):
    first, second = run.read_manifest(1).inputs
    run.resign_manifest(1, inputs=(first, replace(second, signature=first.signature)))


TAMPERING = {
    "model block": (
        lambda run: flip_last_bit(run.get_block_path(run.read_manifest(1).model)),
        "1 fails: .*hash mismatch",
    ),
    "manifest block": (
        lambda run: flip_last_bit(run.get_block_path(run.read_manifest(3).cid)),
        "3 fails: .*hash mismatch",
    ),
    "input block": (
        lambda run: flip_last_bit(run.get_block_path(run.read_manifest(1).inputs[0].update)),
        "1 fails: .*hash mismatch",
    ),
    "validation block": (
        lambda run: flip_last_bit(run.get_block_path(run.read_manifest(2).validation)),
        "2 fails: .*hash mismatch",
    ),
    "missing input": (
        lambda run: run.get_block_path(run.read_manifest(1).inputs[1].update).unlink(),
        "1 cannot be verified",
    ),
    "missing round": (lambda run: (run.directory / "rounds/2.json").unlink(), "2 cannot be verified"),
    "missing last round": (lambda run: (run.directory / "rounds/3.json").unlink(), "3 cannot be verified"),
    "cut tail": (
        lambda run: [path.unlink() for path in run.directory.glob("rounds/3.*")],
        "2 fails: model.safetensors",
    ),
    "round's model": (
        lambda run: flip_last_bit(run.directory / "rounds/1.safetensors"),
        "1 fails: rounds/1.safetensors",
    ),
    "final model": (lambda run: flip_last_bit(run.directory / "model.safetensors"), "3 fails: model.safetensors"),
    "malformed certificate": (lambda run: flip_last_bit(run.directory / "rounds/1.json"), "1 fails: .*malformed"),
    "swapped rounds": (lambda run: run.write_certificate(1, run.read_certificate(3)), "1 fails: .*that of round 3"),
    "dropped signature": (
        lambda run: run.write_certificate(
            1, replace(run.read_certificate(1), signatures=run.read_certificate(1).signatures[:1])
        ),
        "1 fails: .*too few signatures",
    ),
    "other signatures": (
        lambda run: run.write_certificate(
            1, replace(run.read_certificate(1), signatures=run.read_certificate(3).signatures)
        ),
        "1 fails: .*not on the roster",
    ),
    "roster": (lambda run: run.replace_roster(quorum=3), "0 fails: .*not signed by the owner"),
    "signed wrong link": (lambda run: run.resign_manifest(3, parent=run.read_manifest(1).cid), "3 fails: its parent"),
    "signed wrong merge": (
        lambda run: run.resign_manifest(1, model=run.read_manifest(0).model),
        "1 fails: .*differs from the one recomputed",
    ),
    "signed wrong score": (lambda run: run.resign_manifest(1, correct=0), "1 fails: .*claims 0"),
    "signed wrong row count": (lambda run: run.resign_manifest(1, rows=10**6), "1 fails: The validation set"),
    "signed as if published": (
        lambda run: run.resign_manifest(1, kind="published"),
        "1 fails: .*differs from the one recomputed",
    ),
    "signed forged input": (forge_input_signature, "1 fails: .*not signed by that gateway"),
    "signed head unlike its manifest": (
        lambda run: run.write_certificate(
            1, sign_head(run.federation, replace(run.read_certificate(1).head, model=run.read_manifest(0).model))
        ),
        "1 fails: The manifest of round 1 does not match",
    ),
}


@pytest.mark.parametrize("name", TAMPERING)
def test_first_failing_round_is_reported_with_reason(run, name):
    tamper, message = TAMPERING[name]
    tamper(run)
    verified = []
    with pytest.raises(RunError, match=f"^Round {message}"):
        verified.extend(manifest.round for manifest in verify_rounds(RunDirectorySource(run.directory)))
    assert verified == list(range(int(message[0])))


def test_run_directory_verifies_only_under_its_owner(run):
    owner = run.federation.owner_key.address
    assert f"Verified rounds 0 to 3, under owner {owner}" in run_command(
        "verify", "--owner", owner, cwd=run.directory.parent
    )
    assert f"not of {fixtures.OWNER_KEY.address}" in run_failing_command(
        "verify", run.directory, "--owner", fixtures.OWNER_KEY.address
    )


def test_live_federation_verifies_from_node_settings(run, tmp_path):
    federation, path = run.federation, tmp_path / "node.toml"
    with ExitStack() as stack:
        provisioner = NodeProvisioner(federation, stack)
        path.write_bytes(loader.encode_settings(provisioner.provision_gateway("site-1", NO_TIMEOUTS)))
        assert "Verified rounds 0 to 3" in run_command("verify", path)
        path.write_bytes(loader.encode_settings(provisioner.provision_agent(federation.experiment.shards[0], None)))
        assert "also give --chain, --ipfs." in run_failing_command("verify", path)


def test_pruned_round_is_not_reported_as_verified(run):
    run.get_block_path(run.read_manifest(1).model).unlink()
    registry = run.federation.registry
    with pytest.raises(RunError, match=r"Round 1 cannot be verified: .*--from"):
        list(verify_rounds(ChainSource(registry, [DirectoryStore(run.directory / "blocks").get_block])))
    anchor = ["--contract", registry.anchor.contract, "--owner", registry.anchor.owner]
    output = run_command("verify", "--chain", registry.url, "--ipfs", run.directory / "blocks", *anchor, "--from", 2)
    assert "Verified rounds 2 to 3" in output
    assert "Rounds 0 to 1 are not verified" in output


def test_committed_wrong_merge_is_detected_after_roster_change():
    with create_test_federation() as federation:
        registry, owner = federation.registry, federation.owner_key
        registry.set_roster(Roster.create_signed(registry.anchor, owner, 2, registry.get_roster().gateways), owner)
        commit_round(federation)
        commit_round(
            federation, lambda manifest: replace(manifest, model=compute_cid(federation.experiment.genesis.to_bytes()))
        )
        for first_round in (0, 2):
            with pytest.raises(RunError, match="Round 2 fails: the manifest differs from the one recomputed"):
                list(verify_rounds(ChainSource(registry, [federation.store.get_block]), first_round))


@pytest.mark.parametrize(("successors", "reason"), [((), "a retired key"), ((ATTACKER_KEY,), "a forked succession")])
def test_rotation_verifies_and_return_to_retired_key_is_rejected(successors, reason):
    with create_test_federation() as federation:
        registry, owner = federation.registry, federation.owner_key
        anchor, gateways = registry.anchor, registry.get_roster().gateways
        commit_round(federation)
        registry.set_roster(make_rotated_roster(anchor, 2, (owner, SUCCESSOR_KEY), gateways), owner)
        fund_accounts(registry.url, [SUCCESSOR_KEY.address])
        publish_model(registry, federation.store, SUCCESSOR_KEY, federation.experiment.genesis, fixtures.VALIDATION_SET)
        commit_round(federation)
        source = ChainSource(registry, [federation.store.get_block])
        assert [manifest.kind == "published" for manifest in verify_rounds(source)] == [True, False, True, False]

        certificates = [*map(registry.get_certificate, range(4))]
        certificates[3] = sign_head(federation, replace(certificates[3].head, epoch=3))
        rosters = {1: registry.get_roster(1), 2: registry.get_roster(2)}
        rosters[3] = make_rotated_roster(anchor, 3, (owner, *successors), gateways)
        source.get_certificate, source.get_roster = certificates.__getitem__, rosters.__getitem__
        with pytest.raises(RunError, match=f"Round 3 fails: .* from {reason}"):
            list(verify_rounds(source))
