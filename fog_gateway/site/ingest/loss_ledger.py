"""Totals the losses that devices report, across their restarts and the gateway's."""

import copy
import time
from collections import Counter
from pathlib import Path

import msgspec

from fog_gateway.site.schemas.losses import DeviceLosses
from wire.messages.status import MAX_PREVIOUS_RUNS, DeviceRole, RunCounters, StatusMessage
from wire.storage.state_file import StateFile

FILE_NAME = "losses.json"
SAVE_INTERVAL_SECONDS = 10  # The counters are cumulative, so a later status restores what a crash discards.

# For each device. A broker that has crashed may deliver the status of an earlier run, with its previous runs.
_MAX_RUNS = 2 * MAX_PREVIOUS_RUNS
_COUNTER_NAMES = ("packets_missed", "rows_dropped", "rows_lost", "alerts_dropped", "rows_unchecked")
_UNNAMED_RUN = ""  # of a device that reports no delivery status, such as one of release 0.1.0


class _Run(msgspec.Struct):
    id: str
    counters: dict[str, int]
    has_ended: bool = False


class _DeviceRecord(msgspec.Struct):
    role: DeviceRole
    name: str
    time: float = 0.0
    totals: dict[str, int] = {}
    runs: list[_Run] = []


class _LedgerRecord(msgspec.Struct):
    version: int = 1
    devices: list[_DeviceRecord] = []


class LossLedger:
    """One thread at a time may change the ledger, and any thread may call `list_losses`."""

    def __init__(self, state_directory: Path | None) -> None:
        self._state_file = StateFile(state_directory and state_directory / FILE_NAME, _LedgerRecord)
        record = copy.deepcopy(self._state_file.load_record() or _LedgerRecord())
        self._devices = {(device.role, device.name): device for device in record.devices}
        self._unacknowledged_counts: dict[str, int] = {}  # rows, by the name of the sensor
        self._next_save_time = 0.0

    def list_losses(self) -> list[DeviceLosses]:
        return [
            DeviceLosses.model_validate(
                {"name": device.name, "role": device.role, "time": device.time}
                | {name: count for name, count in device.totals.items() if name in DeviceLosses.model_fields}
            )
            for _, device in sorted(self._devices.copy().items())
            if device.totals
        ]

    def record_status(self, name: str, status: StatusMessage) -> None:
        if not status.online and status.protocol is None:  # A last will has no counters, and may be temporary.
            return
        device = self._devices.setdefault((status.role, name), _DeviceRecord(status.role, name))
        if delivery := status.delivery:
            for counters in delivery.previous_runs:
                self._record_run(device, counters, has_ended=True)
            self._record_run(device, delivery, delivery.has_stopped)
        else:
            counters = RunCounters(_UNNAMED_RUN, 0, status.missed, status.dropped, status.lost, status.alerts_dropped)
            self._record_run(device, counters, has_ended=False)
        if time.monotonic() >= self._next_save_time:
            self._save_ledger()

    def record_dropped_alert(self, agent: str) -> None:
        """Count an alert of `agent` that the gateway has dropped."""
        device = self._devices.setdefault(("agent", agent), _DeviceRecord("agent", agent))
        _add_losses(device, Counter(alerts_dropped=1))

    def remove_device(self, name: str) -> None:
        if keys := [key for key in self._devices if key[1] == name]:
            for key in keys:
                del self._devices[key]
            self._unacknowledged_counts.pop(name, None)
            self._save_ledger()

    def _record_run(self, device: _DeviceRecord, report: RunCounters, has_ended: bool) -> None:
        counters = {name: getattr(report, name) for name in _COUNTER_NAMES}
        run = next((run for run in device.runs if run.id == report.run), None)
        run = run or self._start_run(device, report.run, counters)
        if run.id == _UNNAMED_RUN and any(count < run.counters.get(name, 0) for name, count in counters.items()):
            run.counters = {}
        _add_losses(device, Counter(counters) - Counter(run.counters))
        run.counters = dict(Counter(counters) | Counter(run.counters))
        if device.role == "sensor" and not run.has_ended:
            self._unacknowledged_counts[device.name] = report.unacknowledged
            if has_ended:
                self._end_sensor_run(device, run, is_interrupted=not report.has_stopped)

    def _start_run(self, device: _DeviceRecord, run_id: str, counters: dict[str, int]) -> _Run:
        run = _Run(run_id, {})
        if device.runs and (previous := device.runs[-1]).id != _UNNAMED_RUN:
            if device.role == "agent":  # Its counters continue from its checkpoint, which may be behind.
                run.counters = dict(Counter(counters) & Counter(previous.counters))
            elif not previous.has_ended:  # The sensor has no record of that run, as after a reboot.
                self._end_sensor_run(device, previous, is_interrupted=True)
        device.runs = [*device.runs[1 - _MAX_RUNS :], run]
        self._next_save_time = 0.0
        return run

    def _end_sensor_run(self, device: _DeviceRecord, run: _Run, is_interrupted: bool) -> None:
        row_count = self._unacknowledged_counts.pop(device.name, 0)
        agent_runs = (other.runs[-1] for other in self._devices.values() if other.role == "agent" and other.runs)
        if any(agent_run.id == _UNNAMED_RUN for agent_run in agent_runs):
            row_count = 0  # That agent scores rows without acknowledging them.
        _add_losses(device, +Counter(rows_unconfirmed=row_count, interruptions=int(is_interrupted)))
        run.has_ended, self._next_save_time = True, 0.0

    def _save_ledger(self) -> None:
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
        self._state_file.save_record(_LedgerRecord(devices=copy.deepcopy(list(self._devices.values()))))


def _add_losses(device: _DeviceRecord, increments: Counter[str]) -> None:
    if increments:
        device.totals, device.time = dict(Counter(device.totals) + increments), time.time()
