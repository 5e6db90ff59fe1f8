"""The demo's input with `--data`: the table's held-out rows are published to the broker while rounds run."""

import secrets

import numpy as np

from tools.demo.session import DemoSession
from tools.federation.experiment import AgentShard
from tools.federation.provisioning import get_sensor_name
from wire.messages import batch
from wire.mqtt import topics

BATCH_ROWS = 10


class _HeldOutRowPublisher:
    """Publishes an agent's held-out rows cyclically."""

    def __init__(self, session: DemoSession, shard: AgentShard) -> None:
        self._shard, self._connection = shard, session.connection
        self._stream_id, self._published_count = secrets.randbits(63), 0

    def publish_batch(self) -> None:
        rows = self._shard.held_out
        values = rows.x.take(np.arange(self._published_count, self._published_count + BATCH_ROWS), axis=0, mode="wrap")
        payload = batch.encode_batch(self._stream_id, self._published_count, rows.schema.feature_names, values)
        self._connection.publish_message(
            topics.format_rows_topic(self._shard.site, get_sensor_name(self._shard)), payload
        )
        self._published_count += BATCH_ROWS


def start_row_publishers(session: DemoSession) -> None:
    # The genesis model is untrained, so publishing starts after round 1 is installed.
    session.run_until(lambda: session.is_round_installed(1))
    shards = session.federation.experiment.shards
    session.tick_callbacks += [
        _HeldOutRowPublisher(session, shard).publish_batch for shard in shards if len(shard.held_out)
    ]
