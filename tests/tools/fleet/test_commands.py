import re
import stat

import numpy as np
import pytest
from cryptography import x509

from chain.errors import UnreachableError
from chain.ethereum.registry import Registry, fund_accounts
from edge_agent.sensor.settings import SensorSettings
from edge_agent.settings import AgentSettings
from fog_gateway.membership.certificate_authority import CertificateSubject
from fog_gateway.membership.members import GatewayMembers
from fog_gateway.settings import GatewaySettings
from models import starter
from models.errors import DataError
from models.model import Model
from models.privacy.budget import PrivacyBudget
from models.training.numba_trainer import predict_probabilities, train_update
from tests.support import fixtures
from tests.support.command import write_csv
from tests.support.fleet import invoke_cli, load_owner, raise_unreachable, snapshot_files
from tools.errors import RunError
from tools.fleet.inventory import InventorySite
from tools.fleet.kit_privacy import load_kit_budget
from tools.fleet.owner_directory import OwnerDirectory, lock_owner_directory
from tools.fleet.releases import ModelRelease, ReleaseChange
from tools.traffic import ATTACKER_ADDRESS, PLC_ADDRESS, attack, site
from wire.settings import loader

pytestmark = pytest.mark.slow


@pytest.fixture
def owner_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return OwnerDirectory(tmp_path / "fleet")


@pytest.fixture
def init_command(chain, owner_directory):
    return f"init --chain {chain} --ipfs blocks --site a=gw.example.org,lan=192.0.2.1 --site b=2001:db8::2"


def test_init_requires_funds_resumes_and_is_idempotent(init_command, chain, owner_directory, monkeypatch):
    with pytest.raises(RunError, match="owner needs funds") as error_info:
        invoke_cli(init_command)
    keys = {path: data for path, data in snapshot_files(owner_directory).items() if path.suffix == ".key"}
    fund_accounts(chain, [str(error_info.value).partition("some to ")[2][:42]])
    with monkeypatch.context() as patch:
        patch.setattr(Registry, "commit_certificate", raise_unreachable)
        with pytest.raises(UnreachableError):
            invoke_cli(init_command)
    anchor = owner_directory.read_inventory().anchor

    output = invoke_cli(init_command)
    assert "Gateway b needs funds" in output
    assert "enroll witness" in output
    invoke_cli("enroll sensor door --site a --offline")
    before = snapshot_files(owner_directory)
    assert keys.items() <= before.items()
    assert "needs funds" not in invoke_cli(f"{init_command} --fund")
    with pytest.raises(RunError, match="other settings"):
        invoke_cli(f"{init_command} --site c=192.0.2.3")
    assert snapshot_files(owner_directory) == before
    assert (owner_directory.read_inventory().anchor, load_owner(owner_directory).registry.get_head_round()) == (
        anchor,
        0,
    )
    secret_paths = [path for path in before if path.suffix in (".key", ".toml")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secret_paths} == {0o600}

    owner_directory.inventory_path.unlink()
    with pytest.raises(RunError, match="Restore it"):
        invoke_cli(init_command)


def test_enroll_rewrites_only_affected_kits_and_preserves_their_settings(init_command, owner_directory, monkeypatch):
    invoke_cli(f"{init_command} --fund")
    path = owner_directory.get_kit_directory("a") / "gateway.toml"
    path.write_text("keep_rounds = 7\n" + path.read_text())
    invoke_cli("enroll sensor door --site a --ip 192.0.2.21 --offline")
    output = invoke_cli("enroll agent pi --site a --ip 192.0.2.11 --offline")
    assert re.findall(r"fleet/\S+", output) == ["fleet/kits/door/sensor.toml", "fleet/kits/pi", "fleet/directory"]
    sensor = loader.load_settings(owner_directory.get_kit_directory("door") / "sensor.toml", SensorSettings)
    assert sensor.nodes == ("192.0.2.1", "192.0.2.11", "192.0.2.21")

    with monkeypatch.context() as patch:
        patch.setattr(Registry, "commit_certificate", raise_unreachable)
        with pytest.raises(UnreachableError):
            invoke_cli("enroll witness w=192.0.2.9 --offline")
    assert "Gateway w needs funds" in invoke_cli("enroll witness w=192.0.2.9 --offline")
    head = load_owner(owner_directory).registry.get_certificate().head
    assert (head.epoch, head.round) == (2, 1)
    gateway = loader.load_settings(path, GatewaySettings)
    members = GatewayMembers.from_settings(gateway)
    assert (gateway.keep_rounds, members.agents, gateway.listen) == (7, {"pi"}, "[::]:7443")
    assert [peer.dial for peer in members.peers] == ["[2001:db8::2]:7443", "192.0.2.9:7443"]

    for command, reason in [
        ("enroll agent pi --site b", "is taken"),
        ("enroll sensor a --site a", "is taken"),
        ("enroll agent x --site w", "is a witness"),
        ("enroll agent x --site z", "no site"),
        ("enroll agent ../x --site a", "not a name"),
        ("enroll gateway x=192.0.2.9", "cannot both"),
        ("enroll gateway gateway=192.0.2.8", "reserved for certificates"),
        ("revoke nobody", "No site or device"),
        ("rollback 0 --fleet nowhere", "holds no fleet"),
    ]:
        with pytest.raises(RunError, match=reason):
            invoke_cli(command)
    with lock_owner_directory(owner_directory.path), pytest.raises(RunError, match="Another command"):
        invoke_cli("rollback 0")


def test_fleet_privacy_budget_reaches_each_agent_kit(init_command, owner_directory):
    invoke_cli(f"{init_command} --fund --epsilon 2")
    invoke_cli("enroll agent pi --site a --offline")
    agent = loader.load_settings(owner_directory.get_kit_directory("pi") / "agent.toml", AgentSettings)
    assert agent.training.privacy == PrivacyBudget(2) == load_kit_budget(owner_directory.get_kit_directory("a"))
    with pytest.raises(RunError, match="other settings"):
        invoke_cli(f"{init_command} --epsilon 1")


def test_enroll_reissues_a_missing_certificate_for_the_same_key(init_command, owner_directory):
    invoke_cli(f"{init_command} --fund")
    invoke_cli("enroll agent pi --site a --offline")
    before = snapshot_files(owner_directory)
    (owner_directory.get_kit_directory("pi") / "tls.pem").unlink()
    assert "Copy the directory fleet/kits/pi" in invoke_cli("enroll agent pi --site a --offline")
    assert snapshot_files(owner_directory) == before


def test_enroll_applies_changed_gateway_and_broker_addresses(init_command, owner_directory):
    invoke_cli(f"{init_command} --fund")
    inventory_path, kit = owner_directory.inventory_path, owner_directory.get_kit_directory("a")
    inventory_path.write_text(inventory_path.read_text().replace("gw.example.org", "192.0.2.9"))
    invoke_cli("enroll gateway a=192.0.2.9,lan=192.0.2.1 --offline")
    (peer,) = GatewayMembers.from_settings(
        loader.load_settings(owner_directory.get_kit_directory("b") / "gateway.toml", GatewaySettings)
    ).peers
    assert peer.dial == "192.0.2.9:7443"

    inventory_path.write_text(inventory_path.read_text().replace("192.0.2.1:", "192.0.2.9:"))
    (kit / "broker" / "tls.pem").unlink()
    invoke_cli("enroll gateway a=192.0.2.9 --offline")
    subject = CertificateSubject.from_certificate(
        x509.load_pem_x509_certificate((kit / "broker" / "tls.pem").read_bytes())
    )
    assert str(subject.alternative_name.value) == "192.0.2.9"


def test_publish_replaces_the_specified_parts_and_rollback_restores_them(init_command, owner_directory, tmp_path):
    invoke_cli(f"{init_command} --fund")
    site(1, 5).write(tmp_path / "normal.pcap")
    attack("modbus_writes", ATTACKER_ADDRESS, PLC_ADDRESS, seconds=5).write(tmp_path / "attack.pcap")
    with pytest.raises(DataError, match="normal rows and attack rows"):
        invoke_cli("publish --validation normal.pcap=Normal")
    invoke_cli("publish --validation normal.pcap=Normal --validation attack.pcap=Injection")
    assert load_owner(owner_directory).fetch_release().validation.count_rows_by_class().nonzero()[0].tolist() == [0, 5]

    (tmp_path / "model").write_bytes(fixtures.GENESIS_MODEL.to_bytes())
    with pytest.raises(DataError, match="--validation"):
        invoke_cli("publish model")
    invoke_cli(f"publish model --validation {write_csv(tmp_path / 'rows.csv', fixtures.VALIDATION_SET)}")
    assert load_owner(owner_directory).fetch_release().model.schema == fixtures.SCHEMA

    for block in (tmp_path / "blocks").iterdir():
        block.unlink()
    assert "round 3" in invoke_cli("rollback 0")
    assert load_owner(owner_directory).fetch_release().model.to_bytes() == starter.load_model().to_bytes()


def test_init_publishes_the_model_of_a_run(init_command, owner_directory, tmp_path):
    table = write_csv(tmp_path / "rows.csv", fixtures.make_rows(600))
    invoke_cli(f"federate {table} --in-process --rounds 1 --agents 2 --gateways 1 --out run")
    for command in (f"{init_command} --fund", "publish"):
        output = invoke_cli(f"{command} --from run", exit_code=2)
        assert "raw rows of your table" in output and "--share-validation-rows" in output
    assert not owner_directory.path.exists()
    invoke_cli(f"{init_command} --fund --from run --share-validation-rows")
    assert (
        load_owner(owner_directory).fetch_release().model.to_bytes()
        == (tmp_path / "run" / "model.safetensors").read_bytes()
    )
    with pytest.raises(DataError, match="not a run"):
        invoke_cli("publish --from fleet --share-validation-rows")
    invoke_cli(f"publish --from run --validation {write_csv(tmp_path / 'public.csv', fixtures.make_rows(9, seed=1))}")
    assert len(load_owner(owner_directory).fetch_release().validation) == 9


def test_added_class_changes_no_prediction_and_is_trainable():
    before = ModelRelease.from_starter()
    after = ReleaseChange(added_classes=["Ransomware"]).apply_to(before)
    model, rows = Model.from_bytes(after.model.to_bytes()), after.validation
    old_probabilities, new_probabilities = (
        predict_probabilities(before.model, rows.x),
        predict_probabilities(model, rows.x),
    )
    assert (old_probabilities.argmax(axis=1) == new_probabilities.argmax(axis=1)).all()
    assert np.abs(old_probabilities - new_probabilities[:, :-1]).max() < 0.02

    new_class_rows = rows.select_rows(rows.y == model.schema.classes.index("MITM"))
    new_class_rows.y[:] = len(model.schema.classes) - 1
    for seed in range(3):
        model = model.apply_update(train_update(model, new_class_rows, seed))
    assert (predict_probabilities(model, new_class_rows.x).argmax(axis=1) == new_class_rows.y).mean() > 0.8
    with pytest.raises(DataError, match="already has"):
        ReleaseChange(added_classes=["ddos"]).apply_to(before)


@pytest.mark.parametrize(
    "text", ["a", "A=h", "a=h:0", "a=h:70000", "a=0.0.0.0", "a=1.2.3", "a=h,lna=h", "a=h\nx", "a=b.gateway.blockhfl"]
)
def test_invalid_site_is_rejected(text):
    with pytest.raises(RunError):
        InventorySite.from_string(text)
