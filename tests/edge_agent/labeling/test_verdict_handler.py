import json

import msgspec
import pytest

from edge_agent.labeling.label_store import LabelStore
from edge_agent.labeling.recent_rows import RecentRowStore
from tests.support.agent_harness import open_agent_harness
from tests.support.environment import wait_until
from wire.messages.verdicts import VerdictRequest
from wire.mqtt import topics

pytestmark = pytest.mark.slow

FLOOD_ROW = json.dumps({"size": 1, "flags": 100, "rate": 1}).encode()


def test_duplicate_verdict_is_applied_once_and_a_plaintext_broker_requires_accept_labels(tmp_path):
    state_directory = tmp_path / "state"
    with open_agent_harness(tmp_path) as harness:

        def publish_verdict(request):
            topic = topics.format_labels_topic("site", "pi")
            harness.mqtt.publish_message(topic, msgspec.json.encode(request)).wait_for_publish(30)

        harness.gateway.publish_round(1)
        harness.update_settings(accept_labels=True)
        with harness.run_agent():
            harness.publish_rows(FLOOD_ROW)
            incident_id = wait_until(lambda: harness.alerts)[0]["incident"]
            wait_until(lambda: RecentRowStore(state_directory).find_incident(incident_id))
            for request in [VerdictRequest(incident_id, 1, "correct", "Scan")] * 2 + [
                VerdictRequest(incident_id, 2, "confirm")
            ]:
                publish_verdict(request)
            wait_until(
                lambda: (
                    [(label.id, label.class_name) for label in LabelStore(state_directory).list_labels()]
                    == [(2, "Flood")]
                )
            )

        # The agent's persistent session still has the subscription.
        harness.update_settings(accept_labels=False)
        with harness.run_agent():
            publish_verdict(VerdictRequest(incident_id, 3, "dismiss"))
            harness.publish_rows(FLOOD_ROW)
            wait_until(lambda: harness.status.get("accepts_labels") is False and harness.status["scored"])
        assert [label.class_name for label in LabelStore(state_directory).list_labels()] == ["Flood"]
