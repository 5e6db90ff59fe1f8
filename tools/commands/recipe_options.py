"""The options that select an experiment's recipe: its preset, network, strategy, merge rule and ablations."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tools.commands import options
from tools.commands.options import PositiveFloatType

if TYPE_CHECKING:
    from models.recipe import Recipe
    from tools.federation.plugin_loader import PluginReference, PluginReferences

PRESET_NAMES = ("default", "paper")

_PLUGIN_PATTERN = re.compile(r"(.+\.py)(:\w+)?")
_FUNCTION_NAME_BY_OPTION = {"merge": "aggregate", "attack": "attack", "network": "build_network"}
_FIELDS_BY_MERGE: dict[str, dict[str, Any]] = {
    "by-length": {"merge": "mean", "weigh_by_length": True},
    **{
        rule: {"merge": rule, "weigh_by_length": False}
        for rule in ("mean", "by-rows", "median", "trimmed-mean", "krum")
    },
}
_FIELDS_BY_STRATEGY: dict[str, dict[str, Any]] = {
    "fedavg": _FIELDS_BY_MERGE["by-rows"],
    "fedprox": _FIELDS_BY_MERGE["by-rows"] | {"proximal_mu": 0.01},
    "fedadam": _FIELDS_BY_MERGE["by-rows"] | {"server_learning_rate": 0.1},
    "krum": _FIELDS_BY_MERGE["krum"],
}
# Each of these options sets the recipe field of the same name.
_FIELD_OPTIONS = ("epochs", "batch_size", "learning_rate", "proximal_mu", "server_learning_rate", "krum_attackers")
_PRESET_DEFAULT_TEXT = "the preset's"


class ChoiceOrPluginType(click.ParamType[str]):
    """One of `choices`, or a plug-in as `FILE.py` or `FILE.py:NAME`."""

    name = "choice"

    def __init__(self, choices: Sequence[str]) -> None:
        self.choices = tuple(choices)

    def to_info_dict(self) -> Any:
        return {**super().to_info_dict(), "choices": self.choices}

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(self.choices)}|FILE.py]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value not in self.choices:
            if not (match := _PLUGIN_PATTERN.fullmatch(value)):
                self.fail(f"{value!r} is not one of {', '.join(self.choices)}, or a plug-in such as FILE.py:NAME.")
            if not Path(match[1]).is_file():
                self.fail(f"the plug-in file {match[1]} does not exist.")
        return str(value)


RECIPE_OPTIONS = (
    click.option(
        "--preset",
        type=click.Choice(PRESET_NAMES),
        default="default",
        help="The recipe: Block-HFL's, or the paper's table 5.",
    ),
    click.option(
        "--network",
        type=ChoiceOrPluginType(["buckets", "cnn", "lstm", "transformer"]),
        show_default=_PRESET_DEFAULT_TEXT,
    ),
    click.option("--epochs", type=click.IntRange(1, 1000), show_default=_PRESET_DEFAULT_TEXT, help="For each round."),
    click.option("--batch-size", type=click.IntRange(1, 65536), show_default=_PRESET_DEFAULT_TEXT),
    click.option("--learning-rate", type=PositiveFloatType(1), show_default=_PRESET_DEFAULT_TEXT),
    click.option(
        "--strategy",
        type=click.Choice(list(_FIELDS_BY_STRATEGY)),
        help="A baseline from the literature, in place of the preset's merge and defence.",
    ),
    click.option(
        "--merge",
        type=ChoiceOrPluginType(list(_FIELDS_BY_MERGE)),
        show_default=_PRESET_DEFAULT_TEXT,
        help="At both tiers.",
    ),
    click.option(
        "--proximal-mu", type=PositiveFloatType(1000), show_default="0.01 for fedprox", help="FedProx's term."
    ),
    click.option(
        "--server-learning-rate", type=PositiveFloatType(10), show_default="0.1 for fedadam", help="FedAdam's step."
    ),
    click.option(
        "--krum-attackers",
        type=click.IntRange(0, 1 << 16),
        show_default="as many as it tolerates",
        help="The attackers that Krum assumes in each merge.",
    ),
    click.option("--defence", is_flag=True, help="Clipping, the screen and held rounds, under any preset or strategy."),
    click.option("--no-defence", is_flag=True, help="No clipping, screen or held rounds."),
    click.option(
        "--without",
        multiple=True,
        callback=options.parse_name_list,
        metavar="PARTS",
        help="Parts of the recipe to switch off, such as decay or screen.",
    ),
)


def parse_plugin_references(parameters: Mapping[str, Any]) -> PluginReferences:
    from tools.federation.plugin_loader import PluginReference, PluginReferences

    return PluginReferences(
        **{
            option: PluginReference.from_argument(value, function_name)
            for option, function_name in _FUNCTION_NAME_BY_OPTION.items()
            if _PLUGIN_PATTERN.fullmatch(value := parameters.get(option) or "")
        }
    )


def build_recipe(parameters: Mapping[str, Any], defends_by_default: bool = False) -> Recipe:
    """Return the recipe of a command's `parameters`. Raises click.UsageError if they conflict.

    `defends_by_default` turns the defence on under every preset, unless an option turns it off.
    """
    from msgspec import UNSET
    from msgspec.structs import replace

    from models.recipe import PRESETS, Recipe

    if parameters["defence"] and parameters["no_defence"]:
        raise click.UsageError("--defence and --no-defence contradict each other. Leave out one of them.")
    if parameters["strategy"] and parameters["merge"]:
        raise click.UsageError("--strategy and --merge both select the merge rule. Leave out one of them.")
    plugins = parse_plugin_references(parameters)
    fields = _FIELDS_BY_STRATEGY.get(parameters["strategy"], {}) | _FIELDS_BY_MERGE.get(parameters["merge"], {})
    fields |= {name: parameters[name] for name in ("network", *_FIELD_OPTIONS) if parameters[name] is not None}
    fields |= _get_plugin_fields(plugins.merge, plugins.network)
    # The default preset's additions to Recipe's own defaults were chosen for the bucket network.
    is_other_network = parameters["preset"] == "default" and fields.get("network", "buckets") != "buckets"
    recipe = replace(Recipe() if is_other_network else PRESETS[parameters["preset"]], **fields)
    recipe = replace(recipe, merge_by_bucket=recipe.merges_by_bucket or UNSET)
    if parameters["krum_attackers"] is not None and recipe.merge != "krum":
        raise click.UsageError("--krum-attackers needs --strategy krum or --merge krum.")
    if parameters["no_defence"] or (parameters["strategy"] and not parameters["defence"]):
        recipe = recipe.without_defences()
    elif parameters["defence"] or defends_by_default:
        recipe = recipe.with_defences()
    return _apply_ablations(recipe, parameters["without"])


def _get_plugin_fields(merge: PluginReference | None, network: PluginReference | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"merge": "plugin", "weigh_by_length": False} if merge else {}
    if network:
        fields["network"] = "plugin"
    if identities := tuple(reference.compute_identity() for reference in (merge, network) if reference):
        fields["plugins"] = identities
    return fields


def _apply_ablations(recipe: Recipe, parts: Sequence[str]) -> Recipe:
    """A part that is already off is an error, since its ablation would report that the part has no effect."""
    from msgspec.structs import replace

    from models.recipe import ABLATIONS, BUCKET_NETWORK_PARTS

    unused_parts = set() if recipe.network == "buckets" else set(BUCKET_NETWORK_PARTS)
    if not recipe.merges_by_bucket:
        unused_parts.add("merge-by-bucket")
    for part in dict.fromkeys(part for part in parts if part != "none"):
        if part not in ABLATIONS:
            raise click.BadParameter(f"{part!r} is not one of {', '.join(ABLATIONS)}, none.", param_hint="--without")
        ablated_recipe = replace(recipe, **ABLATIONS[part])
        if ablated_recipe == recipe or part in unused_parts:
            raise click.BadParameter(f"the other options give a recipe that has no {part}.", param_hint="--without")
        recipe = ablated_recipe
    return recipe
