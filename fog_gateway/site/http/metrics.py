"""The site's Prometheus metrics, read from the history database on each scrape."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fog_gateway.site.health.schemas import HealthState
from fog_gateway.site.history.database import HistoryDatabase
from fog_gateway.site.status import GatewayStatus

# Device field -> (metric type, name suffix, help text).
_DEVICE_METRICS: dict[str, tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str]] = {
    "last_contact": (GaugeMetricFamily, "last_contact_timestamp_seconds", "Time of the device's last status message."),
    "last_canary": (GaugeMetricFamily, "last_canary_timestamp_seconds", "Time of the sensor's last stored canary."),
    "round": (GaugeMetricFamily, "round", "Round of the device's model."),
    "model_age_seconds": (GaugeMetricFamily, "model_age_seconds", "Time since the device's weights changed."),
    "rows": (CounterMetricFamily, "rows", "Rows scored or published."),
    "dropped": (CounterMetricFamily, "dropped", "Rows or packets dropped, lost or missed."),
    "malformed": (CounterMetricFamily, "malformed", "Messages that the device could not parse."),
    "alerts": (CounterMetricFamily, "alerts", "Alerts raised."),
}


class SiteMetricsCollector(Collector):
    def __init__(self, history: HistoryDatabase, gateway_status: GatewayStatus) -> None:
        self._history, self._gateway_status = history, gateway_status

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_health_metrics()
        for head in self._history.list_rounds(limit=1).items:
            yield GaugeMetricFamily("blockhfl_round", "Round number of the head.", head.round)
            yield GaugeMetricFamily(
                "blockhfl_validation_accuracy", "Validation accuracy of the head.", head.validation_accuracy
            )
        bad_messages = CounterMetricFamily("blockhfl_bad_messages", "Messages that were refused.", labels=["topic"])
        for topic, count in self._gateway_status.bad_message_counts.items():
            bad_messages.add_metric([topic], count)
        yield bad_messages
        incidents = GaugeMetricFamily("blockhfl_incidents", "Stored incidents.", labels=["class", "verdict"])
        for attack, verdict, count in self._history.count_incidents():
            incidents.add_metric([attack, verdict], count)
        yield incidents
        yield from self._collect_device_metrics()
        losses = CounterMetricFamily(
            "blockhfl_device_losses", "Losses over all runs of a device.", labels=["role", "name", "kind"]
        )
        for device_losses in self._gateway_status.list_losses():
            for kind, count in device_losses.get_counts().items():
                losses.add_metric([device_losses.role, device_losses.name, kind], count)
        yield losses

    def _collect_health_metrics(self) -> Iterator[Metric]:
        health = self._gateway_status.get_health()
        yield GaugeMetricFamily("blockhfl_ready", "1 if ready.", not health.list_errors())
        states = GaugeMetricFamily("blockhfl_health", "1 for the area's current state.", labels=["area", "state"])
        for area, current_state in (("detection", health.detection), ("learning", health.learning)):
            for state in get_args(HealthState):
                states.add_metric([area, state], state == current_state)
        yield states
        labels = ["area", "link", "code", "severity", "device"]
        problems = GaugeMetricFamily("blockhfl_problems", "Current problems.", labels=labels)
        counts = Counter(tuple(getattr(problem, label) or "" for label in labels) for problem in health.problems)
        for label_values, count in counts.items():
            problems.add_metric(label_values, count)
        yield problems

    def _collect_device_metrics(self) -> Iterator[Metric]:
        devices, labels = self._history.list_devices(), ["role", "name"]
        online = GaugeMetricFamily("blockhfl_device_online", "1 if the device is online.", labels=labels)
        for device in devices:
            online.add_metric([device.role, device.name], device.state == "online")
        yield online
        for field, (metric_type, name, help_text) in _DEVICE_METRICS.items():
            family = metric_type(f"blockhfl_device_{name}", help_text, labels=labels)
            for device in devices:
                if (value := getattr(device, field)) is not None:
                    family.add_metric([device.role, device.name], value)
            yield family
