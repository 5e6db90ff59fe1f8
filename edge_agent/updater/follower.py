"""Passes each head from the gateway or the chain to the updater, and retries after an error."""

import threading
from collections.abc import Callable

from chain.errors import ChainError
from chain.records.certificate import Certificate
from chain.records.roster import Anchor, Roster
from edge_agent.settings import DownloadLimits
from edge_agent.updater.updater import ModelUpdater, decode_record
from models.errors import DataError
from wire.errors import WireError
from wire.rpc.client import GatewayClient
from wire.rpc.gateway_pb2 import View
from wire.service.error_log import RepeatedErrorLog
from wire.service.retry import repeat_until_stopped

INITIAL_RETRY_DELAY_SECONDS = 0.1
MAX_RETRY_DELAY_SECONDS = 2.0
CHAIN_POLL_INTERVAL_SECONDS = 2.0

_RECOVERABLE_ERRORS = (ChainError, DataError, WireError, OSError)
_ERROR_PREFIX = "No new model: "


def create_gateway_error_log() -> RepeatedErrorLog:
    return RepeatedErrorLog("The agent is synchronized with its gateway.", _RECOVERABLE_ERRORS, _ERROR_PREFIX)


def follow_gateway(
    gateway: GatewayClient,
    updater: ModelUpdater,
    limits: DownloadLimits,
    on_view: Callable[[View | None], None],
    stopping: threading.Event,
    error_log: RepeatedErrorLog,
) -> None:
    """Install each view's head until `stopping` is set. `on_view` then gets the view, or None if the stream ends."""

    def watch_gateway() -> None:
        try:
            for view in gateway.watch_views():
                updater.install_head(
                    decode_record(view.certificate, Certificate, limits),
                    decode_record(view.roster, Roster, limits),
                    decode_record(view.newest_roster, Roster, limits) if view.newest_roster else None,
                )
                on_view(view)
                error_log.log_recovery()
        finally:
            on_view(None)

    repeat_until_stopped(
        watch_gateway, stopping, INITIAL_RETRY_DELAY_SECONDS, error_log, max_retry_interval=MAX_RETRY_DELAY_SECONDS
    )


def follow_chain(url: str, anchor: Anchor, updater: ModelUpdater, stopping: threading.Event) -> None:
    """Poll the chain node at `url` and install its head, until `stopping` is set."""
    from chain.ethereum.registry import Registry  # A slow import, which only an agent with `chain` needs.

    registry = Registry(url, anchor)

    def poll_chain() -> None:
        certificate, newest_roster = registry.get_certificate(), registry.get_roster()
        epoch = certificate.head.epoch
        roster = newest_roster if epoch == newest_roster.epoch else registry.get_roster(epoch)
        updater.install_head(certificate, roster, newest_roster)

    error_log = RepeatedErrorLog("The agent is synchronized with the chain.", _RECOVERABLE_ERRORS, _ERROR_PREFIX)
    repeat_until_stopped(poll_chain, stopping, CHAIN_POLL_INTERVAL_SECONDS, error_log)
