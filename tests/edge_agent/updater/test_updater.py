import os
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from chain.cid import compute_cid
from chain.errors import NotFoundError, RejectedError
from chain.records.roster import Roster
from edge_agent.updater.model_age import ModelAgeTracker
from edge_agent.updater.updater import ModelUpdater
from edge_agent.updater.verifier import RevokedRosterError
from tests.support import fixtures
from tests.support.agent_harness import make_head
from tests.support.signed_records import ATTACKER_KEY, SUCCESSOR_KEY, make_rotated_roster

MODEL_BYTES = fixtures.GENESIS_MODEL.to_bytes()
CID = compute_cid(MODEL_BYTES)
OLD_ROSTER = fixtures.make_roster()
# It omits the third gateway.
NEW_ROSTER = Roster.create_signed(
    fixtures.ANCHOR, fixtures.OWNER_KEY, 2, [fixtures.GATEWAY_KEYS[index].address for index in (0, 1, 3)]
)
NOW, DAY = 1_800_000_000, 24 * 3600


def start_updater(state_directory, served_bytes=MODEL_BYTES):
    updater = ModelUpdater(
        fixtures.ANCHOR, state_directory, [lambda cid, max_bytes: served_bytes], lambda installed: lambda: None
    )
    updater.restore_model()
    return updater


def make_certificate(round, keys=fixtures.GATEWAY_KEYS[1:3]):
    return fixtures.make_certificate(make_head(round, MODEL_BYTES), keys)


def test_new_agent_installs_one_head_of_an_older_roster(tmp_path):
    with pytest.raises(NotFoundError):
        start_updater(tmp_path, b"").install_head(make_certificate(5), OLD_ROSTER, NEW_ROSTER)
    updater = start_updater(tmp_path)
    assert (updater.epoch, updater.installed_model) == (2, None)
    updater.install_head(make_certificate(5), OLD_ROSTER)
    with pytest.raises(RevokedRosterError, match="revoked"):
        updater.install_head(make_certificate(6), OLD_ROSTER)
    assert start_updater(tmp_path).installed_model.head.round == 5


def test_last_head_of_the_old_roster_is_installed_before_the_new_roster_applies(tmp_path):
    updater = start_updater(tmp_path)
    updater.install_head(make_certificate(1), OLD_ROSTER)
    updater.install_head(make_certificate(5), OLD_ROSTER, NEW_ROSTER)
    assert (updater.installed_model.head.round, updater.epoch) == (5, 2)


def test_old_epoch_head_is_accepted_from_the_owner_or_a_remaining_quorum(tmp_path):
    updater = start_updater(tmp_path)
    updater.install_head(make_certificate(1), OLD_ROSTER, NEW_ROSTER)
    updater.install_head(make_certificate(2, fixtures.GATEWAY_KEYS[:2]), OLD_ROSTER)
    updater.install_head(
        fixtures.make_certificate(
            replace(make_head(3, MODEL_BYTES), leader=fixtures.OWNER_KEY.address), [fixtures.OWNER_KEY]
        ),
        OLD_ROSTER,
    )
    assert updater.installed_model.head.round == 3


def test_roster_without_the_owner_signature_revokes_no_key(tmp_path):
    with pytest.raises(RejectedError, match="not signed by the owner"):
        start_updater(tmp_path).install_head(make_certificate(1), OLD_ROSTER, replace(NEW_ROSTER, epoch=9))
    updater = start_updater(tmp_path)
    updater.install_head(make_certificate(2), OLD_ROSTER)
    assert (updater.installed_model.head.round, updater.epoch) == (2, 1)


def make_publication(epoch, round, *successors):
    """Return a certificate and its roster, signed by the last key of `successors`, or by the original owner."""
    keys = fixtures.OWNER_KEY, *successors
    certificate = fixtures.make_certificate(
        replace(make_head(round, MODEL_BYTES, epoch), leader=keys[-1].address), keys[-1:]
    )
    return certificate, make_rotated_roster(fixtures.ANCHOR, epoch, keys, OLD_ROSTER.gateways)


@pytest.mark.parametrize("rotation_source", ["with its head", "before its head", "with no model", "in a lost model"])
def test_retired_key_or_forked_succession_is_rejected_at_any_epoch(tmp_path, rotation_source):
    valid_publication = make_publication(3, 2, SUCCESSOR_KEY)
    if rotation_source == "before its head":
        start_updater(tmp_path).install_head(make_certificate(1), OLD_ROSTER, valid_publication[1])
    elif rotation_source == "with no model":
        with pytest.raises(NotFoundError):
            start_updater(tmp_path, b"").install_head(*valid_publication)
    else:
        start_updater(tmp_path).install_head(*valid_publication)
    if rotation_source == "in a lost model":
        (tmp_path / "installed.msgpack").write_bytes(b"\xff")
    updater = start_updater(tmp_path)
    initial_model = updater.installed_model
    for epoch in (1, 3, 2**32 - 1):
        for successors, reason in [
            ((), "retired key"),
            ((ATTACKER_KEY,), "forked"),
            ((fixtures.GATEWAY_KEYS[6], ATTACKER_KEY), "forked"),
        ]:
            with pytest.raises(RejectedError, match=reason):
                updater.install_head(*make_publication(epoch, 9, *successors))
    assert (updater.installed_model, updater.epoch) == (initial_model, 3)
    updater.install_head(*make_publication(4, 3, SUCCESSOR_KEY, fixtures.GATEWAY_KEYS[6]))
    assert updater.installed_model.head.leader == fixtures.GATEWAY_KEYS[6].address


def test_key_rotation_overrides_a_fast_forward_by_a_stolen_key(tmp_path):
    start_updater(tmp_path).install_head(*make_publication(2**32 - 1, 2**63 - 1))
    start_updater(tmp_path).install_head(*make_publication(2, 2, SUCCESSOR_KEY))
    updater = start_updater(tmp_path)
    assert (updater.installed_model.head.round, updater.epoch) == (2, 2)


@pytest.mark.parametrize("file_name", ["roster.json", "age.json"])
def test_corrupt_auxiliary_file_does_not_prevent_restoring_the_model(tmp_path, file_name):
    start_updater(tmp_path).install_head(make_certificate(1), OLD_ROSTER)
    (tmp_path / file_name).write_bytes(b"\xff{")
    assert start_updater(tmp_path).installed_model.head.round == 1


def test_model_age_falls_back_to_the_model_file_mtime(tmp_path):
    start_updater(tmp_path).install_head(make_certificate(1), OLD_ROSTER)
    os.utime(tmp_path / "installed.msgpack", (0, time.time() - DAY))
    assert DAY <= start_updater(tmp_path).age_tracker.get_age_seconds() < 2 * DAY


@pytest.mark.parametrize(
    ("stop_time", "boot_time", "downtime"),
    [(NOW, NOW + DAY, DAY), (NOW, 0, 0), (NOW, NOW - DAY, 0), (100, NOW, 0), (NOW, 2 * NOW, 0)],
    ids=["correct", "boots in 1970", "boots behind", "was never set", "boots decades ahead"],
)
def test_model_age_ignores_implausible_wall_clock_times(tmp_path, monkeypatch, stop_time, boot_time, downtime):
    def set_clocks(wall, monotonic):
        monkeypatch.setattr(
            "edge_agent.updater.model_age.time", SimpleNamespace(time=lambda: wall, monotonic=lambda: monotonic)
        )

    first_tracker, second_tracker = ModelAgeTracker(tmp_path / "age"), ModelAgeTracker(tmp_path / "age")
    set_clocks(0, 50)
    first_tracker.start_tracking(CID)
    set_clocks(stop_time, 150)
    first_tracker.start_tracking(CID)  # a held round
    first_tracker.save_checkpoint()
    set_clocks(boot_time, 5)
    second_tracker.resume_tracking(CID, 0)
    set_clocks(NOW + 9 * DAY, 25)  # NTP sets the clock.
    assert second_tracker.get_age_seconds() == 100 + downtime + 20
