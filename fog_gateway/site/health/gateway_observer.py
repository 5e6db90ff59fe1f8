"""Observes a running gateway's chain, store, peers and state files."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from chain.keys import Address
from chain.records.roster import MAX_GATEWAYS
from fog_gateway.rounds_driver import RoundDriver
from fog_gateway.settings import GatewaySettings
from fog_gateway.site.health.assessment import FailureCode, GatewayObservation
from wire.errors import WireError
from wire.rpc.client import GatewayClient
from wire.service.error_log import RepeatedErrorLog
from wire.storage.damage_report import DamageScanner


class GatewayObserver:
    def __init__(self, driver: RoundDriver, address: Address) -> None:
        self._driver, self._address = driver, address
        self._last_response_times: dict[Address, float] = {}
        self._executor = ThreadPoolExecutor(MAX_GATEWAYS, "probe")
        self._damage_scanner = DamageScanner(_list_state_directories(driver.settings))

    def probe_peers(self) -> None:
        """Call each peer. An idle federation sends no round message that would show a lost quorum."""
        list(self._executor.map(self._probe_peer, list(self._driver.peer_clients.items())))

    def _probe_peer(self, peer: tuple[Address, GatewayClient]) -> None:
        with suppress(WireError, ValueError):  # gRPC raises ValueError if the peer was removed during the call.
            peer[1].get_gateway_time()
            self._last_response_times[peer[0]] = time.monotonic()

    def observe_gateway(
        self, unreachable_broker: str | None, history_error: str | None, has_head: bool
    ) -> GatewayObservation:
        driver, now = self._driver, time.monotonic()
        parent_state = driver.parent_state
        roster_addresses = parent_state.current_roster.gateways if parent_state else ()
        names = {peer.address: peer.name for peer in driver.members.peers}
        error_logs: dict[FailureCode, RepeatedErrorLog] = {
            "chain_unreachable": driver.chain_error_log,
            "commit_failed": driver.transaction_error_log,
            "store_unwritable": driver.head_store_error_log,
            "roster_mismatch": driver.roster_error_log,
            "rights_outdated": driver.rights_error_log,
        }
        return GatewayObservation(
            has_head=has_head,
            unreachable_broker=unreachable_broker,
            history_error=history_error,
            failures={
                code: (failure.cause, now - failure.start_time)
                for code, error_log in error_logs.items()
                if (failure := error_log.failure)
            },
            quorum=parent_state.current_roster.quorum if parent_state else 0,
            is_on_roster=self._address in roster_addresses,
            peer_silences={
                names.get(address, address): now - self._last_response_times.setdefault(address, now)
                for address in roster_addresses
                if address != self._address
            },
            damage=self._damage_scanner.list_problems(),
        )


def _list_state_directories(settings: GatewaySettings) -> list[Path]:
    directories = [settings.state_directory, settings.state_directory / "notifications", settings.token_file.parent]
    store_directory = None if "://" in settings.store else Path(settings.store)
    optional = [settings.mosquitto, settings.directory and settings.directory.parent, store_directory]
    return [*directories, *filter(None, optional)]
