"""Compile Registry.sol into the artifact that ships: `python -m contracts.build`, after `.ci/install`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from contracts import ARTIFACT_PATH

SOURCE_PATH = ARTIFACT_PATH.with_suffix(".sol")
NODE_MODULES_DIRECTORY = SOURCE_PATH.parent.parent / ".tools" / "solidity" / "node_modules"

_SETTINGS = {
    # The latest version that ganache supports. It limits OpenZeppelin to 5.4: later releases use MCOPY.
    "evmVersion": "shanghai",
    "viaIR": True,
    "optimizer": {"enabled": True, "runs": 1_000_000},
    # Without the source hash, a change to a comment does not change the bytecode.
    "metadata": {"bytecodeHash": "none"},
    "outputSelection": {SOURCE_PATH.name: {"Registry": ["abi", "evm.bytecode.object"]}},
}


def _is_dependency_warning(diagnostic: dict[str, Any]) -> bool:
    source_file: str = diagnostic.get("sourceLocation", {}).get("file", "")
    return diagnostic["severity"] == "warning" and source_file.startswith("@openzeppelin/")


def build_artifact() -> str:
    """Return the artifact as JSON text. Exits on any error, and on any warning outside OpenZeppelin."""
    solc = NODE_MODULES_DIRECTORY / ".bin" / "solcjs"
    if not solc.exists():
        sys.exit("The Solidity compiler is not installed. Run .ci/install first.")
    compiler_input = {
        "language": "Solidity",
        "sources": {SOURCE_PATH.name: {"content": SOURCE_PATH.read_text()}},
        "settings": _SETTINGS,
    }
    # solcjs truncates large input and output on pipes, so both are files.
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_path, output_path = Path(temporary_directory, "request"), Path(temporary_directory, "reply")
        input_path.write_text(json.dumps(compiler_input))
        with input_path.open() as stdin, output_path.open("w") as stdout:
            command = [str(solc), "--standard-json", "--base-path", str(NODE_MODULES_DIRECTORY)]
            subprocess.run(command, stdin=stdin, stdout=stdout, check=True, timeout=240)
        output = json.loads(output_path.read_text().splitlines()[-1])
    if diagnostics := [entry for entry in output.get("errors", []) if not _is_dependency_warning(entry)]:
        sys.exit("\n".join(diagnostic["formattedMessage"] for diagnostic in diagnostics))
    compiled_contract = output["contracts"][SOURCE_PATH.name]["Registry"]
    artifact = {
        "version": 1,
        "abi": compiled_contract["abi"],
        "bytecode": "0x" + compiled_contract["evm"]["bytecode"]["object"],
    }
    return json.dumps(artifact, indent=1) + "\n"


if __name__ == "__main__":
    ARTIFACT_PATH.write_text(build_artifact())
