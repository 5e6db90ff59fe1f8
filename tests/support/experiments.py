"""Runs `federate` in the test's process, and reads the examples of the documentation."""

import json
import re

from click.testing import CliRunner

from tests.support.environment import REPOSITORY_ROOT
from tools.commands.federation import federate

QUICK_OPTIONS = ("--in-process", "--no-baselines", "--rounds", 1, "--gateways", 1, "--agents", 2)


def invoke_federate(output_directory, *arguments):
    """Return the report and the output. `arguments` override QUICK_OPTIONS."""
    arguments = [*QUICK_OPTIONS, *arguments, "--out", output_directory]
    result = CliRunner().invoke(federate, map(str, arguments), standalone_mode=False, catch_exceptions=False)
    return json.loads((output_directory / "report.json").read_text()), result.output


def read_example(heading, language):
    """Return the first code block in `language` under `heading` in docs/experiments.md."""
    section = (REPOSITORY_ROOT / "docs" / "experiments.md").read_text().partition(f"\n## {heading}\n")[2]
    return re.search(rf"^```{language}\n(.*?)^```$", section, re.M | re.S)[1]
