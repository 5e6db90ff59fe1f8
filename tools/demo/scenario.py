"""The demo's script: one site labels a new attack, and another site then detects it."""

import itertools
import time

from edge_agent.labeling.labeler import Labeler
from edge_agent.labeling.recent_rows import WINDOW_SECONDS
from edge_agent.packet_filter import PacketFilter
from models.errors import DataError
from tools.demo.packet_source import SensorPipe
from tools.demo.session import DemoSession, stdout_console
from tools.traffic import ATTACKER_ADDRESS, BASIC_ATTACKS, PLC_ADDRESS, SERVER_ADDRESS, attack, site
from wire.messages.alerts import Alert

UNSEEN_ATTACK_NAME = "modbus_writes"
ATTACK_SECONDS = 6
_BACKGROUND_SECONDS = 60
_ALERT_TIMEOUT_SECONDS = 10


class DemoScenario:
    def __init__(self, session: DemoSession, sensor_pipes: list[SensorPipe]) -> None:
        self._session, self._sensor_pipes = session, sensor_pipes
        self._seeds = itertools.count()
        self._background_end_time = 0.0
        session.tick_callbacks += [self._schedule_background_traffic, *(pipe.send_due_packets for pipe in sensor_pipes)]

    def run(self) -> None:
        session, (first_pipe, second_pipe, third_pipe) = self._session, self._sensor_pipes
        _print_narration(f"Every site runs the starter model. Someone scans a server at {second_pipe.shard.site}.")
        self._replay_attack(second_pipe, "syn_scan", ATTACKER_ADDRESS, SERVER_ADDRESS, _ALERT_TIMEOUT_SECONDS)

        while not self._label_unseen_attack(first_pipe):
            _print_narration("A stopped node missed the attack, so it is repeated.")
        session.run_until(lambda: session.is_round_installed(1))

        _print_narration(f"Now another host tries the same at {third_pipe.shard.site}, which has labelled nothing.")
        later_alert = self._replay_attack(
            third_pipe, UNSEEN_ATTACK_NAME, "192.168.1.77", PLC_ADDRESS, _ALERT_TIMEOUT_SECONDS
        )
        _print_narration(
            f"Caught, with what {first_pipe.shard.site} learnt." if later_alert else "Missed: it needs more labels."
        )

        _print_narration("More attacks follow, until Ctrl-C.")
        known_attacks = [name for name, kind in BASIC_ATTACKS.items() if not kind.held_out]
        for index, (pipe, name) in enumerate(zip(itertools.cycle(self._sensor_pipes), itertools.cycle(known_attacks))):
            session.run_for(ATTACK_SECONDS)
            _print_narration(f"{name.replace('_', ' ').capitalize()} at {pipe.shard.site}.")
            self._replay_attack(pipe, name, f"192.168.1.{70 + index % 7}", f"192.168.1.{2 + index % 5}", ATTACK_SECONDS)

    def _label_unseen_attack(self, pipe: SensorPipe) -> bool:
        """Replay the attack and label it. Return False if the agent has none of its rows because a node stopped."""
        session = self._session
        session.run_until(lambda: session.listening_nodes.issuperset((pipe.shard.agent, pipe.sensor_name)))
        stop_count = session.stop_count
        _print_narration(
            f"At {pipe.shard.site}, {ATTACKER_ADDRESS} overwrites a controller's registers. "
            "The model was not trained on this attack."
        )
        start_ns = time.time_ns()
        alert = self._replay_attack(pipe, UNSEEN_ATTACK_NAME, ATTACKER_ADDRESS, PLC_ADDRESS, ATTACK_SECONDS)
        _print_narration(f"The model classified it as {alert.blockhfl.attack}." if alert else "No alert.")
        session.run_for(WINDOW_SECONDS + 1)

        name, end_ns = BASIC_ATTACKS[UNSEEN_ATTACK_NAME].label, time.time_ns()
        _print_narration(
            f"The operator there labels it: "
            f"blockhfl label missed {name} --from {(end_ns - start_ns) / 1e9:.0f}s --source {ATTACKER_ADDRESS}"
        )
        try:
            (label,) = Labeler(pipe.agent_state_directory).label_period(
                name, start_ns, end_ns, PacketFilter(source=ATTACKER_ADDRESS)
            )
        except DataError:
            if session.stop_count == stop_count:
                raise
            return False
        _print_narration(
            f"{label.row_count} rows are labelled. They stay at the site; its agent trains, and opens a round."
        )
        return True

    def _replay_attack(
        self, pipe: SensorPipe, name: str, attacker: str, target: str, timeout_seconds: float
    ) -> Alert | None:
        """Schedule the attack `name`, and return the first alert on `attacker`, or None after `timeout_seconds`."""
        pipe.schedule_capture(attack(name, attacker, target, 0, ATTACK_SECONDS, next(self._seeds)), time.time())
        self._session.alerts.clear()

        def find_alert() -> Alert | None:
            site_alerts = (alert for alert in self._session.alerts if alert.blockhfl.site == pipe.shard.site)
            return next((alert for alert in site_alerts if alert.src_ip == attacker), None)

        self._session.run_until(find_alert, timeout_seconds)
        return find_alert()

    def _schedule_background_traffic(self) -> None:
        if (now := time.time()) >= self._background_end_time:
            self._background_end_time = now + _BACKGROUND_SECONDS
            for pipe in self._sensor_pipes:
                pipe.schedule_capture(site(next(self._seeds), _BACKGROUND_SECONDS), now)


def _print_narration(text: str) -> None:
    stdout_console.print(text, style="cyan")
