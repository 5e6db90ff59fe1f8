"""Three gateway processes and an agent process that a test can kill and restart.

The test acts as one more agent at each site, so it controls when each round starts.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
from msgspec.structs import replace

from chain.errors import ChainError, NotFoundError
from chain.records.manifest import MAX_MANIFEST_BYTES, Manifest
from chain.stores.store import DirectoryStore
from fog_gateway.rounds.election import rank_gateways
from fog_gateway.rounds.timing import RoundTiming
from fog_gateway.settings import GatewaySettings
from models.aggregation import update_file
from models.weights import Weights
from tests.support import fixtures
from tests.support.environment import wait_until
from tools.federation.bootstrap import create_federation
from tools.federation.experiment import ExperimentPlan, prepare_experiment
from tools.federation.provisioning import NodeProvisioner
from wire.errors import WireError
from wire.messages import batch
from wire.mqtt import topics
from wire.mqtt.connection import MqttConnection
from wire.rpc.client import GatewayClient
from wire.service.shutdown import FOLLOW_PARENT
from wire.settings import loader
from wire.tls import NodeIdentity

TIMING = RoundTiming(collect=40, timeout=3, interval=0, poll=0.5)
RETENTION_ROUNDS = 5
SITE_NAMES = ("site-1", "site-2", "site-3")
AGENT_NAME = "agent-1"


class RecoveryHarness:
    """site-1 uses the federation's store. The other sites start with empty directories and fetch from it."""

    def __init__(self, stack, directory, services, broker=None, hosts=None):
        experiment = prepare_experiment(fixtures.make_rows(300), ExperimentPlan(agents=1, gateways=3))
        self.federation = stack.enter_context(create_federation(experiment, services))
        self.registry, self.directory, self.broker = self.federation.registry, directory, broker
        self.settings, self.processes, self._clients = {}, {}, {}
        provisioner = NodeProvisioner(self.federation, stack)
        for site, host in (hosts or {}).items():
            provisioner.peers[site] = replace(provisioner.peers[site], dial=f"{host}:{7000 + SITE_NAMES.index(site)}")
        for site in SITE_NAMES:
            gateway = provisioner.provision_gateway(site, TIMING)
            self.settings[site] = replace(
                gateway,
                agents=("feeder", *(gateway.agents if broker else ())),
                store=gateway.store if site == SITE_NAMES[0] else str(directory / site / "blocks"),
                keep_rounds=RETENTION_ROUNDS,
            )
            tls = provisioner.authority.issue_node_credentials(
                NodeIdentity("agent", "feeder", site), directory / site / "feeder"
            )
            self._clients[site] = GatewayClient(provisioner.peers[site], tls)
            stack.callback(self._clients[site].close)
        if broker:
            agent = provisioner.provision_agent(experiment.shards[0], broker)
            self.settings[AGENT_NAME] = replace(agent, training=type(agent.training)())
        self._base_update = update_file.decode_update(
            fixtures.train_update(experiment.genesis), experiment.genesis.spec
        )
        stack.callback(lambda: [self.kill_node(name) for name in list(self.processes)])

    def start_node(self, name, env=None, **changes):
        settings, node_directory = replace(self.settings[name], **changes), self.directory / name
        node_directory.mkdir(exist_ok=True)
        (node_directory / "breakpoint").unlink(missing_ok=True)
        (node_directory / "node.toml").write_bytes(loader.encode_settings(settings))
        role = "gateway" if isinstance(settings, GatewaySettings) else "agent"
        with (node_directory / "events").open("wb") as events_file, (node_directory / "log").open("ab") as log_file:
            self.processes[name] = psutil.Popen(
                [sys.executable, "-P", Path(__file__).with_name("launcher.py"), role, node_directory / "node.toml"],
                stdin=subprocess.PIPE,
                stdout=events_file,
                stderr=log_file,
                env=os.environ | {FOLLOW_PARENT: "1"} | (env or {}),
            )

    def start_stopped_nodes(self):
        for name in self.settings.keys() - self.processes.keys():
            self.start_node(name)

    def kill_node(self, name):
        process = self.processes.pop(name)
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.communicate()

    def restart_node(self, name, **options):
        self.kill_node(name)
        self.start_node(name, **options)

    def set_breakpoint(self, name, breakpoint_name):
        (self.directory / name / "breakpoint").write_text(breakpoint_name)

    def kill_at_breakpoint(self, name):
        wait_until(lambda: self.processes[name].status() == psutil.STATUS_STOPPED)
        self.kill_node(name)

    def read_log(self, name):
        return (self.directory / name / "log").read_text()

    def read_events(self, name, event_type):
        lines = (self.directory / name / "events").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == event_type]

    def get_head(self):
        return self.wait_for_commit(None)

    def wait_for_manifest(self, head, site="site-2"):
        def read_manifest():
            with contextlib.suppress(ChainError):
                return DirectoryStore(self.settings[site].store).get_block(head.manifest, MAX_MANIFEST_BYTES)

        return Manifest.from_bytes(wait_until(read_manifest))

    def predict_leader_order(self):
        """Return the next round's ranking. Every site gets the same update, so the tie-break decides."""
        scores = {key.address: 0 for key in self.federation.gateway_keys.values()}
        return [self.federation.get_site_name(address) for address in rank_gateways(scores, self.get_head().manifest)]

    def submit_updates(self, sites=SITE_NAMES):
        """Submit a trained update in round 1, then small alternating multiples, so each round has new bytes."""
        head = self.get_head()
        scale = (-1) ** head.round * (1 + head.round / 1000) / 100 if head.round else 1
        tensors = {name: tensor * scale for name, tensor in self._base_update.tensors.items()}
        data = update_file.encode_update(Weights(tensors, self._base_update.buckets), quantize=True)

        def try_submit(site):
            try:
                with contextlib.closing(self._clients[site].watch_views()) as views:
                    view = next(views)
                if json.loads(view.certificate)["head"]["round"] < head.round:
                    return False
                # A site with an update omitted from the last round would otherwise stay one update ahead.
                if view.accepting:
                    self._clients[site].submit_update(head.round + 1, head.manifest, data)
            except WireError:  # The gateway is starting or stopped.
                return site not in self.processes or self.registry.get_head_round() > head.round
            return True

        for site in sites:
            wait_until(lambda site=site: try_submit(site))
        return head.round + 1

    def wait_for_commit(self, round_number):
        def read_head():
            with contextlib.suppress(NotFoundError):  # While it mines, anvil may show a round and then not.
                return self.registry.get_certificate(round_number).head

        return wait_until(read_head)

    def run_round(self, sites=SITE_NAMES):
        return self.wait_for_commit(self.submit_updates(sites))

    def wait_for_install(self, head):
        expected = (head.round, head.model)
        wait_until(
            lambda: expected in [(event["round"], event["cid"]) for event in self.read_events(AGENT_NAME, "installed")]
        )

    def run_complete_round(self):
        """Run rounds until one has every site's input and the agent has installed its model."""
        for name in self.processes:
            wait_until(lambda name=name: self.read_events(name, "listening"))
        for _ in range(5):
            head = self.run_round()
            if self.broker:
                self.wait_for_install(head)
            if len(self.wait_for_manifest(head).inputs) == len(SITE_NAMES):
                return head
        raise AssertionError("none of five rounds included every site's input")

    def probe_detection_round(self):
        """Trigger an alert, and return the round of the model that raised it."""
        alerts, rows = [], fixtures.make_rows(300)
        subscriptions = [topics.format_alerts_topic("site-1", "+")]
        with MqttConnection(self.broker, "test", subscriptions, lambda _, data: alerts.append(data)) as mqtt:

            def probe_alerts():
                # A new sensor name each time, so that the alert is not merged into an earlier incident.
                topic = topics.format_rows_topic("site-1", f"probe-{os.urandom(4).hex()}")
                with contextlib.suppress(RuntimeError):  # not connected yet
                    mqtt.publish_message(
                        topic, batch.encode_batch(1, 0, rows.schema.feature_names, rows.x)
                    ).wait_for_publish(5)
                with contextlib.suppress(AssertionError):
                    return wait_until(lambda: alerts, 1)

            return json.loads(wait_until(probe_alerts)[-1])["blockhfl"]["round"]
