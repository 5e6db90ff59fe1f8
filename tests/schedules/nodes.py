"""Honest gateways and agents: the production logic, driven in memory."""

from chain.errors import RejectedError
from edge_agent.training.scheduler import TrainingRequest, TrainingScheduler
from edge_agent.updater.updater import InstalledModel
from edge_agent.updater.verifier import UpdateVerifier
from fog_gateway.rounds.effects import CommitRound, ReadChain, SendMessage, StoreBlocks
from fog_gateway.rounds.messages import CommitNotification
from fog_gateway.rounds.state_machine import RoundStateMachine
from tests.schedules.primitives import TIMING, compute_cid_cached
from tests.support import fixtures
from wire.errors import WireError

ROUNDS_PER_LABEL = 2


class SimulatedGateway:
    def __init__(self, simulation, key):
        self.simulation, self.key, self.address = simulation, key, key.address
        self.agents = []
        self.store = {}  # the only state that survives a crash
        self.state_machine = self._published_state = None
        self.is_store_available = self.is_chain_reachable = True

    def start_node(self):
        if not self.state_machine:
            self._clock_rate, self._clock_offset = (
                self.simulation.rng.uniform(0.9, 1.1),
                self.simulation.rng.uniform(-3600, 3600),
            )
            self.state_machine = RoundStateMachine(self.key, frozenset(agent.name for agent in self.agents), TIMING)

    def crash_node(self):
        self.state_machine = None
        for agent in self.agents:
            agent.acknowledged_marker = None

    @property
    def now(self):
        return self._clock_offset + self._clock_rate * self.simulation.now

    @property
    def is_busy(self):
        return bool(
            self.state_machine and self.state_machine.current_round and self.state_machine.current_round.is_open
        )

    def handle_tick(self):
        self.read_chain()
        if self.state_machine:
            self.apply_effects(self.state_machine.handle_tick(self.now))

    def receive_message(self, sender, message):
        if self.state_machine:
            self.apply_effects(self.state_machine.handle_message(sender, message, self.now))

    def read_chain(self):
        if not (self.state_machine and self.is_chain_reachable):
            return
        parent_state = self.simulation.parent_state
        if self.state_machine.current_round and self.state_machine.current_round.parent_state is parent_state:
            return
        head = parent_state.certificate.head
        if self._fetch_block(head.manifest) and self._fetch_block(head.model):
            self.apply_effects(self.state_machine.handle_head(parent_state, self.now))

    def _fetch_block(self, cid):
        if cid not in self.store and self.is_store_available:
            for peer in self.simulation.gateways:
                if (
                    peer.state_machine
                    and cid in peer.store
                    and self.simulation.is_connected(self.address, peer.address)
                ):
                    self.store[cid] = peer.store[cid]
        return cid in self.store

    def apply_effects(self, effects):
        simulation = self.simulation
        for effect in effects:
            if simulation.should_inject_fault("crash between effects"):
                simulation.crash_and_restart(self)
                return
            match effect:
                case SendMessage():
                    simulation.send_message(self.address, effect.recipient, effect.message)
                case StoreBlocks() if not self.is_store_available:
                    break
                case StoreBlocks():
                    self.store.update((compute_cid_cached(block), block) for block in effect.blocks)
                case CommitRound():
                    simulation.oracle.check_certificate(effect.certificate, "a gateway")
                    if self.is_chain_reachable:
                        simulation.call_over_network(self._commit_round, effect.certificate)
                case ReadChain():
                    simulation.call_later(0.05, self.read_chain)
        if (round_state := (self.state_machine.current_round, self.is_busy)) != self._published_state:
            self._published_state = round_state
            for agent in self.agents:
                simulation.call_later(0.01, agent.handle_tick)

    def _commit_round(self, certificate):
        simulation, previous_state = self.simulation, self.simulation.parent_state
        simulation.commit_round(certificate)
        if self.state_machine and simulation.parent_state is not previous_state:
            for peer in simulation.gateways:
                if peer is not self:
                    simulation.send_message(self.address, peer.address, CommitNotification(certificate.head.round))


class _TrainingPendingError(Exception):
    """Suspends the scheduler until the simulated training time has elapsed."""


class _SimulatedScheduler(TrainingScheduler):
    """The production scheduler with no disk, training process or socket."""

    def __init__(self, agent):
        self._agent = self._gateway = agent
        self._cached_update, self._must_resubmit, self._retry_time = None, False, 0.0
        self.completed_update = None

    def _should_open_round(self, round_number):
        if self._agent.has_new_labels:
            self._agent.has_new_labels, self._agent.last_training_round = False, round_number - 1 + ROUNDS_PER_LABEL
            self._cached_update = None
        return round_number <= self._agent.last_training_round

    def _train_update(self, parent):
        if not self._agent.has_labels:
            return b""
        data, self.completed_update = self.completed_update, None
        if data is None:
            raise _TrainingPendingError
        return data


class SimulatedAgent:
    def __init__(self, simulation, name, gateway, training_seconds, has_labels):
        self.simulation, self.name, self.gateway = simulation, name, gateway
        self.training_seconds, self.has_labels = training_seconds, has_labels
        self.has_new_labels, self.last_training_round = False, -1
        self.scheduler = self.acknowledged_marker = None
        self.is_busy = False
        self.update_scale = 1  # negative for an agent with wrong labels
        self._markers_by_update = {}
        self.reset_state()

    def reset_state(self):
        self.verifier, self.installed_model = UpdateVerifier(fixtures.ANCHOR), None
        self.simulation.oracle.record_agent_reset(self.name)

    def start_node(self):
        self.scheduler = self.scheduler or _SimulatedScheduler(self)

    def crash_node(self):
        self.scheduler, self.acknowledged_marker, self.is_busy = None, None, False

    def add_labels(self):
        self.has_labels = self.has_new_labels = True

    def try_install(self, certificate, roster, data):
        """Return whether the head of `certificate` is installed after the attempt."""
        if certificate.head != self.verifier.head:
            try:
                model = self.verifier.verify_model(certificate, roster, data)
            except RejectedError:
                return False
            self.simulation.oracle.record_install(self.name, certificate, data)
            self.verifier.record_installation(certificate.head, roster)
            self.installed_model = InstalledModel(certificate.head, model)
        return True

    def handle_tick(self):
        state_machine = self.gateway.state_machine
        if self.is_busy or not (self.scheduler and state_machine and state_machine.current_round):
            return
        current_round, parent_state = state_machine.current_round, state_machine.current_round.parent_state
        if not self.try_install(
            parent_state.certificate, parent_state.head_roster, self.gateway.store[parent_state.manifest.model]
        ):
            # After a chain rollback, the agent cannot respond until the chain passes its installed round.
            self.acknowledged_marker = None
        elif current_round.is_accepting_update(self.name):
            self._run_scheduler(TrainingRequest(self.installed_model, current_round.is_open))

    def _run_scheduler(self, request):
        try:
            self.scheduler._handle_request(request)
        except _TrainingPendingError:
            self.is_busy = True
            self.simulation.call_later(self.training_seconds, self._finish_training, self.scheduler, request)
        except WireError:
            pass

    def _finish_training(self, scheduler, request):
        if scheduler is self.scheduler:
            marker, scheduler.completed_update = self.simulation.create_update(self, request.parent.head.round + 1)
            self._markers_by_update[scheduler.completed_update] = marker
            self.is_busy = False
            self._run_scheduler(request)
            scheduler.completed_update = None

    def submit_update(self, round_number, parent, data):
        state_machine = self.gateway.state_machine
        if not state_machine or self.simulation.should_inject_fault("loss"):
            raise WireError("unreachable")
        try:
            effects = state_machine.handle_update(self.name, round_number, parent, data, self.gateway.now)
        except RejectedError as error:
            raise WireError(str(error)) from error
        self.gateway.apply_effects(effects)
        if self.gateway.state_machine is not state_machine or self.simulation.should_inject_fault("loss"):
            raise WireError("no acknowledgement")
        if data:
            self.acknowledged_marker = self._markers_by_update[data]
