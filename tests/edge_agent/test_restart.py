import threading

import pytest

from tests.support import fixtures
from tests.support.agent_harness import open_agent_harness
from tests.support.disks import fill_disk, mount_small_tmpfs
from tests.support.environment import wait_until
from wire.messages import batch
from wire.settings.sections import ListenerSettings

pytestmark = pytest.mark.slow


def test_graceful_restart_under_load_loses_no_row(tmp_path):
    rows, batch_count = fixtures.make_rows(3000), 300
    with open_agent_harness(tmp_path) as harness:
        harness.gateway.publish_round(1)

        def publish_batches():
            for index in range(batch_count):
                harness.publish_rows(batch.encode_batch(7, index * len(rows), rows.schema.feature_names, rows.x))

        with harness.run_agent():
            wait_until(lambda: harness.status.get("round"))
            publisher = threading.Thread(target=publish_batches)
            publisher.start()
            wait_until(lambda: harness.alerts)
        wait_until(lambda: not harness.status["online"])
        first_run_count = harness.status["scored"]
        publisher.join()
        with harness.run_agent() as agent:
            wait_until(
                lambda: (
                    harness.status["online"] and harness.status["scored"] >= batch_count * len(rows) - first_run_count
                )
            )
            assert first_run_count + harness.status["scored"] == batch_count * len(rows)
            agent.kill()
        wait_until(lambda: harness.status == {"online": False})


@pytest.mark.slow
def test_agent_with_a_full_disk_and_no_stored_model_detects(tmp_path, closed_port):
    with mount_small_tmpfs(tmp_path / "disk") as disk, open_agent_harness(tmp_path) as harness:
        harness.update_settings(state=disk / "state", http=ListenerSettings(listen=f"127.0.0.1:{closed_port}"))
        filler_path = fill_disk(disk)
        harness.gateway.publish_round(1)
        with harness.run_agent():
            harness.publish_rows(b'{"size": 1, "flags": 100, "rate": 1}')
            assert wait_until(lambda: harness.alerts)[0]["class"] == "Flood"
            wait_until(lambda: "disk_full" in str(harness.status.get("health")))
            filler_path.unlink()
            wait_until((disk / "state" / "installed.msgpack").exists)
