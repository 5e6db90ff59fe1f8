"""A minority of Byzantine gateways that share their keys and received messages, and store nothing."""

from msgspec.structs import replace

from chain.records.certificate import Certificate
from chain.records.manifest import Manifest, SignedInput
from fog_gateway.rounds.messages import Attestation, InputOffer, Proposal, RoundStatus
from fog_gateway.rounds.validator import InputWithUpdate
from tests.schedules.primitives import MARKER_BUCKETS, compute_cid_cached, make_marked_update, recover_signer_cached
from tests.support import fixtures
from tests.support.fixtures import ANCHOR

PROPOSAL_FORGERIES = ("lead out of turn", "misstate scores", "omit inputs", "wrong merge", "wrong parent")
BYZANTINE_BEHAVIORS = (
    *PROPOSAL_FORGERIES,
    "two inputs",
    "poison",
    "stale input",
    "stall",
    "sign anything",
    "under-sign",
)

_POISONED_MODEL = fixtures.GENESIS_MODEL.apply_update(fixtures.GENESIS_MODEL.weights).to_bytes()
_UNRELATED_CID = compute_cid_cached(b"another history")


class ByzantineCoalition:
    def __init__(self, simulation, keys):
        self.simulation = simulation
        self.keys = {key.address: key for key in keys}
        self.behaviors = [behavior for behavior in BYZANTINE_BEHAVIORS if simulation.rng.random() < 0.5]
        self._update_scale = simulation.rng.choice((-3, 200)) if "poison" in self.behaviors else 1
        self._parent_state = None
        self._proposals = {}

    def receive_message(self, recipient, sender, message):
        simulation = self.simulation
        if self._parent_state is not simulation.parent_state:
            self._parent_state, self._validator = (
                simulation.parent_state,
                simulation.get_validator(simulation.parent_state),
            )
            self._honest_inputs, self._byzantine_inputs, self._forged_input_counts = {}, {}, set()
        if isinstance(message, Attestation) and message.manifest in self._proposals:
            head, signatures = self._proposals[message.manifest]
            if (
                recover_signer_cached(head.compute_digest(ANCHOR), message.signature) == sender
            ):  # The signature is for the current epoch.
                signatures[sender] = message.signature
                self._submit_certificate(head, signatures)
        if message.round != self._validator.round_number:
            return
        match message:
            case RoundStatus() if recipient not in message.holds:
                simulation.send_message(recipient, sender, self._build_response(recipient, sender))
            case InputOffer() if message.input.parent == self._validator.parent_cid:
                self._honest_inputs[sender] = InputWithUpdate(message.input, message.update)
                self._send_forged_proposal(recipient)
            case Proposal() if "sign anything" in self.behaviors:
                head = Manifest.from_bytes(message.manifest).to_head(self._parent_state.current_roster.epoch)
                signature = self.keys[recipient].sign_digest(head.compute_digest(ANCHOR))
                simulation.send_message(recipient, sender, Attestation(message.round, head.manifest, signature))

    def _build_response(self, byzantine_address, peer):
        rng = self.simulation.rng
        if "stall" in self.behaviors and rng.random() < 0.9:
            return RoundStatus(self._validator.round_number, (peer,))
        is_stale = "stale input" in self.behaviors and rng.random() < 0.3
        version = rng.randrange(2) if "two inputs" in self.behaviors else 0
        gateway_input = self._get_input(
            byzantine_address, version, _UNRELATED_CID if is_stale else self._validator.parent_cid
        )
        return InputOffer(self._validator.round_number, gateway_input.input, gateway_input.update)

    def _get_input(self, byzantine_address, version, parent):
        if (byzantine_address, version, parent) not in self._byzantine_inputs:
            data = make_marked_update(version, MARKER_BUCKETS[-1], self._update_scale)
            signed_input = SignedInput.create_signed(
                ANCHOR, self.keys[byzantine_address], self._validator.round_number, parent, compute_cid_cached(data), 1
            )
            self._byzantine_inputs[byzantine_address, version, parent] = InputWithUpdate(signed_input, data)
        return self._byzantine_inputs[byzantine_address, version, parent]

    def _send_forged_proposal(self, byzantine_address):
        """Propose regardless of rank, twice per round: with a quorum of inputs, and with all of them."""
        simulation, roster = self.simulation, self._parent_state.current_roster
        inputs = self._honest_inputs | {
            address: self._get_input(address, 0, self._validator.parent_cid) for address in self.keys
        }
        forgeries = [behavior for behavior in self.behaviors if behavior in PROPOSAL_FORGERIES]
        if not forgeries or len(inputs) in self._forged_input_counts:
            return
        if len(inputs) not in (roster.quorum, len(roster.gateways)):
            return
        self._forged_input_counts.add(len(inputs))
        behavior = simulation.rng.choice(forgeries)
        if behavior == "omit inputs" and len(inputs) > roster.quorum:
            del inputs[simulation.rng.choice(list(self._honest_inputs))]
        outcome = self._validator.build_proposal(byzantine_address, inputs.values())
        manifest = self._falsify_manifest(outcome.manifest, behavior)
        head = manifest.to_head(roster.epoch)
        signatures = {address: key.sign_digest(head.compute_digest(ANCHOR)) for address, key in self.keys.items()}
        self._proposals[head.manifest] = head, signatures
        proposal = Proposal(
            head.round, manifest.to_bytes(), tuple(gateway_input.update for gateway_input in outcome.inputs)
        )
        for gateway in simulation.gateways:
            for delay in (0, simulation.rng.uniform(0, 10)):
                simulation.call_later(delay, simulation.send_message, byzantine_address, gateway.address, proposal)
        self._submit_certificate(head, signatures)

    def _falsify_manifest(self, manifest, behavior):
        match behavior:
            case "misstate scores":
                return replace(manifest, scores=tuple((score + 30) % 61 for score in manifest.scores))
            case "wrong merge":
                return replace(manifest, model=compute_cid_cached(_POISONED_MODEL))
            case "wrong parent":
                return replace(manifest, parent=self._parent_state.manifest.parent or _UNRELATED_CID)
        return manifest

    def _submit_certificate(self, head, signatures):
        """Send a certificate to the chain and to an agent, possibly padded with duplicate signatures."""
        simulation, roster = self.simulation, self._parent_state.current_roster
        certificate = Certificate.from_signatures(head, signatures)
        if len(signatures) >= roster.quorum:
            simulation.oracle.check_certificate(certificate, "a Byzantine gateway")
        elif "under-sign" not in self.behaviors:
            return
        elif simulation.rng.random() < 0.5:
            certificate = Certificate(head, (certificate.signatures * roster.quorum)[: roster.quorum])
        simulation.call_over_network(simulation.commit_round, certificate)
        if len(signatures) < roster.quorum or head.model == compute_cid_cached(_POISONED_MODEL):
            simulation.rng.choice(simulation.agents).try_install(certificate, roster, _POISONED_MODEL)
