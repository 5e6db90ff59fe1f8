"""The options that `federate`, `sweep` and `attacks` share, and the job that they describe."""

import re
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tools.commands import options, recipe_options
from tools.commands.options import PATH_TYPE, PositiveFloatType

if TYPE_CHECKING:
    from tools.experiments.job import ExperimentJob
    from tools.federation.experiment import PoisoningAttack


MAX_GATEWAYS = 64
MAX_LIST_LENGTH = 1000

_GATEWAY_COUNT_BY_PRESET = {"default": 3, "paper": 2}
POISONING_ATTACK_NAMES = ("sign-flip", "scale", "noise", "label-flip", "little-is-enough")
# These do not affect the model, and a node's URL can contain an API key that a report must not publish.
_UNREPORTED_OPTIONS = ("out", "chain", "ipfs", "funder")


class IntegerListType(click.ParamType[tuple[int, ...]]):
    """A list such as `4,8,16` or `0-4`, without repeats."""

    name = "list"

    def __init__(self, minimum: int, maximum: int) -> None:
        self._item_type = click.IntRange(minimum, maximum)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, ...]:
        numbers: list[int] = []
        for item in value.split(","):
            if not (bounds := re.fullmatch(r"(\d{1,20})(?:-(\d{1,20}))?", item.strip())):
                self.fail(f"{value!r} is not a list such as 4,8,16 or 0-4.")
            first, last = (self._item_type.convert(int(bound), param, ctx) for bound in bounds.groups(bounds[1]))
            if last < first:
                self.fail(f"{item} is a descending range. Write {last}-{first}.")
            if len(numbers) + last - first >= MAX_LIST_LENGTH:
                self.fail(f"give at most {MAX_LIST_LENGTH} numbers.")
            numbers += range(first, last + 1)
        return tuple(dict.fromkeys(numbers))


_SHARED_OPTIONS = (
    click.argument("data", nargs=-1, required=True, type=PATH_TYPE),
    options.label_option,
    options.normal_option,
    options.columns_option,
    click.option(
        "--keep",
        multiple=True,
        callback=options.parse_name_list,
        metavar="COLUMNS",
        help="Columns to use although they look like times, addresses, identifiers or labels.",
    ),
    click.option("--drop-duplicates", is_flag=True, help="Keep only the first of equal rows."),
    click.option(
        "--drop", multiple=True, callback=options.parse_name_list, metavar="COLUMNS", help="Columns to leave out."
    ),
    click.option(
        "--classes",
        type=click.Choice([2, 6, 15]),
        help="2 joins all attacks. Edge-IIoTset also has 6 groups (its default) or 15 types.",
    ),
    *recipe_options.RECIPE_OPTIONS,
    click.option(
        "--trainer",
        type=click.Choice(["numba", "keras"]),
        show_default="numba for buckets and cnn",
        help="Keras needs the tensorflow extra.",
    ),
    click.option("--gateways", type=click.IntRange(1, MAX_GATEWAYS), show_default="3; 2 for the paper"),
    click.option("--rounds", type=click.IntRange(1), default=10),
    click.option(
        "--alpha", type=PositiveFloatType(), default=0.5, help="Dirichlet concentration: lower is more uneven."
    ),
    click.option(
        "--participation", type=PositiveFloatType(1), default=1.0, help="The fraction of agents that train in a round."
    ),
    options.epsilon_option,
    options.delta_option,
)


def add_shared_options[F: Callable[..., Any]](command: F) -> F:
    for option in reversed(_SHARED_OPTIONS):
        command = option(command)
    return command


def is_option_set(context: click.Context, name: str) -> bool:
    return context.get_parameter_source(name) is not ParameterSource.DEFAULT


def build_job(
    context: click.Context, agent_count: int, seed: int, attack: PoisoningAttack | None = None
) -> ExperimentJob:
    """Return the job of a command's context. Raises click.UsageError if its options conflict."""
    from models.recipe import COMPILED_NETWORKS
    from models.tables import TableOptions
    from tools.experiments.job import ExperimentJob
    from tools.federation.experiment import ExperimentPlan

    parameters = context.params
    # `attacks` compares the recipe with plain averaging, which the paper's preset would equal.
    recipe = recipe_options.build_recipe(parameters, defends_by_default=context.command.name == "attacks")
    has_kernels = recipe.network in COMPILED_NETWORKS
    if parameters["trainer"] == "numba" and not has_kernels:
        raise click.UsageError(f"--network {parameters['network']} trains only with Keras. Leave out --trainer.")
    gateway_count = parameters["gateways"] or _GATEWAY_COUNT_BY_PRESET[parameters["preset"]]
    return ExperimentJob(
        parameters["data"],
        TableOptions(
            parameters["label"],
            parameters["drop"],
            parameters["normal"],
            parameters["classes"],
            parameters.get("partition_by"),
            parameters["keep"],
            parameters["columns"],
            parameters["drop_duplicates"],
            parameters.get("split_by"),
            parameters.get("test", ()),
        ),
        ExperimentPlan(
            agent_count,
            gateway_count,
            parameters["rounds"],
            parameters["alpha"],
            seed,
            recipe,
            parameters["trainer"] or ("numba" if has_kernels else "keras"),
            attack,
            parameters["participation"],
            # An agent's rows never change, so one release has the whole budget.
            options.build_privacy_budget(parameters["epsilon"], parameters["delta"], releases=1),
        ),
        parameters["out"],
        format_command_line(context),
        recipe_options.parse_plugin_references(parameters),
    )


def format_command_line(context: click.Context) -> str:
    arguments = ["blockhfl", str(context.command.name), *map(str, context.params["data"])]
    for name, value in sorted(context.params.items()):
        if name in ("test", "vary"):
            arguments += [argument for item in value for argument in (f"--{name}", str(item))]
        elif name not in ("data", *_UNREPORTED_OPTIONS) and (is_option_set(context, name) or name in ("seed", "seeds")):
            arguments.append("--" + name.replace("_", "-"))
            if value is not True:
                arguments.append(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    return click.format_filename(shlex.join(arguments))
