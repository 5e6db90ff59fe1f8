"""Creates the keys, certificates and settings of a local federation's nodes."""

from contextlib import ExitStack

from edge_agent.settings import AgentSettings, TrainingSettings
from fog_gateway.membership.certificate_authority import CertificateAuthority
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.settings import GatewaySettings, PeerSettings
from tools.embedded.ports import LOOPBACK_HOST, reserve_port
from tools.federation.bootstrap import Federation
from tools.federation.experiment import AgentShard
from tools.processes.supervisor import NodeRole, ProcessSupervisor
from wire.settings import loader
from wire.settings.sections import BrokerSettings, GatewayEndpoint
from wire.storage.atomic_file import write_atomically
from wire.tls import NodeIdentity


class NodeProvisioner:
    """Writes each node's keys, certificates and settings. Gateway ports stay reserved until `stack` closes."""

    def __init__(self, federation: Federation, stack: ExitStack) -> None:
        self._federation = federation
        self.authority = CertificateAuthority.create_self_signed()
        self.peers = {
            site: PeerSettings(
                address=key.address, name=site, dial=f"{LOOPBACK_HOST}:{stack.enter_context(reserve_port())}"
            )
            for site, key in federation.gateway_keys.items()
        }

    def provision_gateway(self, site: str, timing: RoundTiming) -> GatewaySettings:
        federation = self._federation
        directory = federation.directory / site
        federation.gateway_keys[site].write_file(directory / "gateway.key")
        return GatewaySettings(
            name=site,
            listen=self.peers[site].dial,
            key=directory / "gateway.key",
            chain=federation.registry.url,
            store=federation.store_location,
            keep_rounds=0,  # Retain every round, for the run's archive and for an external store.
            agents=federation.experiment.get_site_agents(site),
            anchor=federation.registry.anchor,
            tls=self.authority.issue_node_credentials(NodeIdentity.for_gateway(site), directory),
            timing=timing,
            peers=tuple(peer for peer in self.peers.values() if peer.name != site),
        )

    def provision_agent(self, shard: AgentShard, broker: BrokerSettings | None) -> AgentSettings:
        federation = self._federation
        directory = federation.directory / shard.agent
        rows_path = directory / "rows.safetensors" if len(shard.train) else None
        if rows_path:
            write_atomically(rows_path, shard.train.to_bytes())
        site_agents = federation.experiment.get_site_agents(shard.site)
        return AgentSettings(
            name=shard.agent,
            state=directory,
            sensors=(get_sensor_name(shard),) if len(site_agents) > 1 else (),
            anchor=federation.registry.anchor,
            tls=self.authority.issue_node_credentials(NodeIdentity("agent", shard.agent, shard.site), directory),
            gateway=GatewayEndpoint(name=shard.site, dial=self.peers[shard.site].dial),
            broker=broker,
            training=TrainingSettings(
                rows=rows_path,
                rounds=federation.experiment.plan.rounds,
                seed=shard.seed,
                trainer=federation.experiment.plan.trainer,
                keep_updates=federation.get_updates_directory(shard),
                privacy=shard.privacy,
            ),
        )

    def start_node(self, supervisor: ProcessSupervisor, node_settings: GatewaySettings | AgentSettings) -> None:
        role: NodeRole = "gateway" if isinstance(node_settings, GatewaySettings) else "agent"
        path = self._federation.directory / node_settings.name / f"{role}.toml"
        write_atomically(path, loader.encode_settings(node_settings), 0o600)
        supervisor.start_process(node_settings.name, role, path)


def get_sensor_name(shard: AgentShard) -> str:
    return shard.agent.replace("agent", "sensor")
