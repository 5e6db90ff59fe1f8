from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

import pytest

from tests.recovery.fleet import SITE_NAMES, RecoveryHarness
from tests.support import services
from tests.support.environment import wait_until
from tests.support.namespaces import create_namespaces, create_veth_pair
from tools.federation.bootstrap import ExternalServices

pytestmark = pytest.mark.slow

MAJORITY_HOST, MINORITY_HOST = "10.9.0.1", "10.9.0.2"


def test_majority_continues_and_partitioned_site_rejoins(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", f"{MAJORITY_HOST},{MINORITY_HOST}")
    # gRPC's threads stay in the namespace that they start in, where later tests would lose their connections.
    with (
        create_namespaces(2) as (majority_namespace, minority_namespace),
        ProcessPoolExecutor(1, get_context("spawn")) as executor,
    ):
        executor.submit(run_partition_scenario, majority_namespace, minority_namespace, tmp_path).result()


def run_partition_scenario(majority_namespace, minority_namespace, tmp_path):
    with majority_namespace.enter_namespace(), ExitStack() as stack:
        create_veth_pair(majority_namespace, f"{MAJORITY_HOST}/24", minority_namespace, f"{MINORITY_HOST}/24")
        chain = stack.enter_context(services.run_anvil(host=MAJORITY_HOST))
        fleet = RecoveryHarness(
            stack,
            tmp_path,
            ExternalServices(chain),
            hosts=dict(zip(SITE_NAMES, (MAJORITY_HOST, MAJORITY_HOST, MINORITY_HOST), strict=True)),
        )
        with minority_namespace.enter_namespace():
            fleet.start_node("site-3")
        fleet.start_stopped_nodes()
        fleet.run_complete_round()

        minority_namespace.run_ip("link", "set", "wire", "down")
        missed_heads = [fleet.run_round(SITE_NAMES[:2]) for _ in range(2)]
        assert [len(fleet.wait_for_manifest(head).inputs) for head in missed_heads] == [2, 2]
        minority_namespace.run_ip("link", "set", "wire", "up")

        fleet.run_complete_round()
        journal_path = fleet.settings["site-3"].state_directory / "journal.json"
        wait_until(lambda: all(head.model in journal_path.read_text() for head in missed_heads))
