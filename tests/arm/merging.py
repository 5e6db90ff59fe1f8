"""Builds and validates a round's proposal from inputs created on x86-64. It runs on both architectures."""

import pickle
import platform
import sys
from pathlib import Path

from fog_gateway.rounds.validator import RoundValidator
from tests.support.fixtures import GATEWAY_KEYS


def build_proposal(parent_state, site_updates):
    """Return the first gateway's proposal, after each site has merged its agents' updates."""
    validator = RoundValidator(parent_state)
    inputs = [validator.build_input(key, updates) for key, updates in zip(GATEWAY_KEYS, site_updates, strict=False)]
    return validator.build_proposal(GATEWAY_KEYS[0].address, inputs)


def validate_proposal(parent_state, proposal):
    return RoundValidator(parent_state).validate_proposal(
        proposal.manifest, [entry.update for entry in proposal.inputs]
    )


if __name__ == "__main__":
    assert platform.machine() == "aarch64"
    request_path, response_path = map(Path, sys.argv[1:])
    parent_state, site_updates, x86_proposal = pickle.loads(request_path.read_bytes())
    response_path.write_bytes(
        pickle.dumps((build_proposal(parent_state, site_updates), validate_proposal(parent_state, x86_proposal)))
    )
