"""Runs a federation as one process for each gateway and agent, each with a settings file."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.settings import SiteHttpSettings
from tools.federation.bootstrap import Federation
from tools.federation.provisioning import NodeProvisioner
from tools.processes.supervisor import ProcessSupervisor
from wire.messages import events
from wire.settings.sections import BrokerSettings

_DAY_SECONDS = 24 * 3600
# Waits for every update and input, so that the result does not depend on the machine's load.
NO_TIMEOUTS = RoundTiming(collect=_DAY_SECONDS, timeout=_DAY_SECONDS, interval=0)

_SERVICE_CHECK_INTERVAL_SECONDS = 2


@contextmanager
def launch_nodes(
    federation: Federation,
    log_directory: Path,
    timing: RoundTiming = NO_TIMEOUTS,
    broker: BrokerSettings | None = None,
    http_settings: Mapping[str, SiteHttpSettings] | None = None,
    use_forkserver: bool = False,
) -> Iterator[ProcessSupervisor]:
    """Start every node, and yield their supervisor. `http_settings` enables the dashboards and their verdicts."""
    with ExitStack() as stack:
        provisioner = NodeProvisioner(federation, stack)
        supervisor = stack.enter_context(ProcessSupervisor(log_directory, use_forkserver))
        for site in federation.experiment.sites:
            gateway_settings = provisioner.provision_gateway(site, timing)
            provisioner.start_node(
                supervisor,
                replace(gateway_settings, broker=broker, http=http_settings[site])
                if http_settings
                else gateway_settings,
            )
        for shard in federation.experiment.shards:
            provisioner.start_node(
                supervisor, replace(provisioner.provision_agent(shard, broker), accept_labels=bool(http_settings))
            )
        yield supervisor


def run_multiprocess(federation: Federation, log_directory: Path) -> Generator[events.ServiceEvent]:
    """Yield the nodes' events until every agent has installed the last round. Raises RunError if a node exits."""
    experiment = federation.experiment
    pending_agents = {shard.agent for shard in experiment.shards}
    committed_round = 0
    with launch_nodes(federation, log_directory, use_forkserver=True) as supervisor:
        while pending_agents or committed_round < experiment.plan.rounds:
            event = supervisor.poll_event(_SERVICE_CHECK_INTERVAL_SECONDS)
            if event is None:
                check_services(federation)
                head_round = federation.registry.get_head_round()
            else:
                head_round = event.round - 1 if isinstance(event, events.CommittedEvent) else 0
            # A gateway that missed its receipt emits no event, so the commit is read from the chain.
            while committed_round < head_round:
                committed_round += 1
                receipt = federation.registry.get_receipt(committed_round)
                yield events.CommittedEvent(committed_round, receipt.transaction, receipt.gas, 0.0, node="chain")
            if isinstance(event, events.CommittedEvent):
                if event.round <= committed_round:
                    continue
                committed_round = event.round
            if isinstance(event, events.InstalledEvent) and event.round == experiment.plan.rounds:
                pending_agents.discard(event.node)
            if event:
                yield event


def check_services(federation: Federation) -> None:
    """Raise ChainError if the chain or the store is unavailable. The nodes would retry indefinitely."""
    federation.registry.verify_anchor()
    federation.store.check_available()
