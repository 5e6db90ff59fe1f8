"""The Solidity registry and its compiled artifact."""

from pathlib import Path

ARTIFACT_PATH = Path(__file__).with_name("Registry.json")
