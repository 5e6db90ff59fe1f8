"""Options and their types that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from models.privacy.budget import PrivacyBudget

SITE_METAVAR = "NAME=ADDRESS"
PATH_TYPE = click.Path(path_type=Path)
EXISTING_FILE_TYPE = click.Path(exists=True, dir_okay=False, path_type=Path)


class PositiveFloatType(click.ParamType[float]):
    """A finite float in (0, maximum]. click.FloatRange accepts NaN and infinity."""

    name = "number"

    def __init__(self, maximum: float = math.inf) -> None:
        self._maximum = maximum

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = click.FLOAT.convert(value, param, ctx)
        if not (0 < number <= self._maximum and math.isfinite(number)):
            upper_bound = f"at most {self._maximum}" if self._maximum < math.inf else "finite"
            self.fail(f"{value} is not above 0 and {upper_bound}.")
        return number


def parse_name_list(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names from a repeatable option whose values are comma-separated lists."""
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def combine_decorators[F: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Return a decorator that applies `decorators`, listed in help text order."""

    def apply_decorators(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def build_privacy_budget(epsilon: float | None, delta: float | None, **fields: int) -> PrivacyBudget | None:
    """Return the budget for --epsilon and --delta, or None without --epsilon. Raises UsageError if it is invalid."""
    if epsilon is None:
        if delta is not None:
            raise click.UsageError("--delta needs --epsilon.")
        return None
    import msgspec

    from models.privacy import budget

    try:
        return msgspec.convert(
            {"epsilon": epsilon, "delta": delta or budget.DEFAULT_DELTA, **fields}, budget.PrivacyBudget
        )
    except msgspec.ValidationError:
        raise click.UsageError(
            f"--epsilon must be from {budget.MIN_EPSILON:g} to {budget.MAX_EPSILON:g}, "
            f"and --delta from {budget.MIN_DELTA:g} to {budget.MAX_DELTA:g}."
        ) from None


epsilon_option = click.option(
    "--epsilon", type=PositiveFloatType(), help="Make each agent's updates differentially private for one row."
)
delta_option = click.option("--delta", type=PositiveFloatType(), show_default="1e-5", help="With --epsilon.")
label_option = click.option("--label", metavar="COLUMN", help="The column that holds each row's class.")
normal_option = click.option(
    "--normal",
    multiple=True,
    callback=parse_name_list,
    metavar="CLASSES",
    help="The benign classes, if not named normal or benign. * matches any text.",
)
columns_option = click.option(
    "--columns",
    multiple=True,
    callback=parse_name_list,
    metavar="NAMES",
    help="Column names for tables with no header.",
)
fleet_option = click.option("--fleet", "fleet_path", type=PATH_TYPE, default="fleet", help="The owner directory.")
from_run_option = click.option(
    "--from", "run_directory", type=PATH_TYPE, metavar="RUN", help="Take the model of a federate run."
)
share_validation_option = click.option(
    "--share-validation-rows",
    "shares_validation_rows",
    is_flag=True,
    help="With --from: send the run's validation rows, which are raw rows of your table, to every gateway and store.",
)
fund_option = click.option(
    "--fund", "should_fund", is_flag=True, help="Fund accounts from a development chain's unlocked account."
)
