"""Expands the options of `sweep` into jobs of `federate`, whose options it takes from that command's definition."""

import csv
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tools.commands.federation import OUTPUT_OPTIONS, build_federate_job, federate
from tools.commands.federation_options import is_option_set

if TYPE_CHECKING:
    from tools.experiments.job import ExperimentJob
    from tools.experiments.sweep import SweepJob

MAX_RUNS = 10_000
DEFAULT_AGENT_COUNTS = (4, 8, 16)
# The value of --vary that leaves the option out.
OMITTED_VALUE = "none"

# `sweep` has its own --agents and --seeds, which take lists.
INHERITED_PARAMETERS = tuple(
    parameter for parameter in federate.params if parameter.name not in (*OUTPUT_OPTIONS, "agents", "seed")
)
_OPTIONS_BY_NAME = {
    parameter.opts[0].removeprefix("--"): parameter
    for parameter in federate.params
    if isinstance(parameter, click.Option) and parameter.name not in (*OUTPUT_OPTIONS, "seed")
}
_ATTACK_DEFAULTS = {"attack": None, "attackers": 0, "liars": 0}


def build_sweep_jobs(context: click.Context) -> list[SweepJob]:
    """Return a job for each combination of the varied options, number of agents and seed, in that order.

    Raises click.UsageError if any combination is invalid.
    """
    from tools.experiments.sweep import SweepJob

    parameters = context.params
    values_by_name = _parse_variations(context)
    has_default_grid = not values_by_name and parameters["partition_by"] is None
    agent_counts = parameters["agents"] or (DEFAULT_AGENT_COUNTS if has_default_grid else (None,))
    dimensions: list[Sequence[Any]] = [*values_by_name.values(), agent_counts, parameters["seeds"]]
    if (run_count := math.prod(map(len, dimensions))) > MAX_RUNS:
        raise click.UsageError(f"--vary, --agents and --seeds give {run_count:,} runs; the maximum is {MAX_RUNS:,}.")
    sweep_jobs = []
    for *values, agent_count, seed in itertools.product(*dimensions):
        options = dict(zip(values_by_name, values, strict=True))
        arguments = [f"--seed={seed}", *([f"--agents={agent_count}"] if agent_count else [])]
        sweep_jobs.append(SweepJob(options, _build_job(context, options, arguments)))
    has_attack_option = any(name in values_by_name or parameters[name] for name in _ATTACK_DEFAULTS)
    if has_attack_option and not any(sweep_job.job.plan.attack for sweep_job in sweep_jobs):
        raise click.UsageError("Give --attack together with --attackers N or --liars N, with N above 0.")
    return sweep_jobs


def _parse_variations(context: click.Context) -> dict[str, list[str]]:
    """Return the distinct values of each option that --vary names."""
    values_by_name: dict[str, list[str]] = {}
    for variation in context.params["vary"]:
        name, _, text = variation.partition("=")
        name = name.strip().removeprefix("--").replace("_", "-")
        if name not in _OPTIONS_BY_NAME:
            hint = "Use --seeds." if name in ("seed", "seeds") else f"Choose from {', '.join(_OPTIONS_BY_NAME)}."
            raise click.BadParameter(f"{name!r} is not an option that can vary. {hint}", param_hint="--vary")
        if name in values_by_name or is_option_set(context, str(_OPTIONS_BY_NAME[name].name)):
            raise click.UsageError(f"--vary {name} conflicts with another value for --{name}. List all in one --vary.")
        values = [value.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for value in row]
        if not (values and all(values)):
            message = f"{variation!r} lacks a value. Write {name}=A,B, with {OMITTED_VALUE} to leave the option out."
            raise click.BadParameter(message, param_hint="--vary")
        values_by_name[name] = list(dict.fromkeys(values))
    return values_by_name


def _build_job(context: click.Context, options: Mapping[str, str], arguments: Sequence[str]) -> ExperimentJob:
    """Parse the varied options as `federate` does, and add the fixed ones from the `sweep` context."""
    try:
        varied_arguments = [argument for name, value in options.items() for argument in _format_option(name, value)]
        data_arguments = map(str, context.params["data"])
        run_context = federate.make_context("federate", [*varied_arguments, *arguments, "--", *data_arguments])
        parameters = run_context.params
        for name in (str(parameter.name) for parameter in INHERITED_PARAMETERS):
            if is_option_set(context, name):
                parameters[name] = context.params[name]
                run_context.set_parameter_source(name, ParameterSource.COMMANDLINE)
        # A combination such as --attack noise with 0 attackers is the clean run of a sweep over attacks.
        if not (parameters["attack"] and (parameters["attackers"] or parameters["liars"])):
            for name, default in _ATTACK_DEFAULTS.items():
                parameters[name] = default
                run_context.set_parameter_source(name, ParameterSource.DEFAULT)
        return build_federate_job(run_context)
    except click.UsageError as error:
        prefix = "".join(f"--vary {name}={value}: " for name, value in options.items())
        raise click.UsageError(prefix + error.format_message(), context) from error


def _format_option(name: str, value: str) -> list[str]:
    if value == OMITTED_VALUE:
        return []
    if not _OPTIONS_BY_NAME[name].is_flag:
        return [f"--{name}={value}"]
    return [f"--{name}"] if click.BOOL.convert(value, None, None) else []
