"""The plug-ins that a local experiment has activated in this process.

Nothing here loads code, and no service activates a plug-in, so a fleet rejects every model that needs one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from models.arrays import AnyArray
from models.errors import DataError
from models.recipe import Recipe

if TYPE_CHECKING:
    from models.training.keras_plugin import KerasNetworkPlugin

# Maps the updates, one in each row, and their numbers of training rows to the aggregate.
MergeFunction = Callable[[AnyArray, AnyArray], AnyArray]
# Maps the attacker's honest update, every honest update and a random generator to the update that it sends.
AttackFunction = Callable[[AnyArray, AnyArray, object], AnyArray]


@dataclass(frozen=True)
class PluginSet:
    merge: MergeFunction | None = None
    attack: AttackFunction | None = None
    network: KerasNetworkPlugin | None = None


_active_plugins = PluginSet()


@contextmanager
def activate_plugins(plugin_set: PluginSet) -> Iterator[None]:
    """Make `plugin_set` available to all threads until the block ends."""
    global _active_plugins
    previous_plugins, _active_plugins = _active_plugins, plugin_set
    try:
        yield
    finally:
        _active_plugins = previous_plugins


def get_active_plugins() -> PluginSet:
    return _active_plugins


def get_network_plugin() -> KerasNetworkPlugin:
    """Return the active network plug-in. Raises DataError if there is none."""
    if _active_plugins.network is None:
        raise _build_plugin_error("network", "Train with a built-in --network, or use the run's --export-data files.")
    return _active_plugins.network


def get_merge_plugin() -> MergeFunction:
    """Return the active merge plug-in. Raises DataError if there is none."""
    if _active_plugins.merge is None:
        raise _build_plugin_error("merge rule", "Train with a built-in --merge.")
    return _active_plugins.merge


def require_plugins(recipe: Recipe, inference_only: bool) -> None:
    """Raise DataError if `recipe` needs a plug-in that is not active. Inference needs no merge rule."""
    if recipe.network == "plugin":
        get_network_plugin()
    if recipe.merge == "plugin" and not inference_only:
        get_merge_plugin()


def _build_plugin_error(part: str, hint: str) -> DataError:
    return DataError(
        f"The model's {part} is a plug-in, which runs only in the experiment that names it. "
        f"A fleet never loads code from a model. {hint}"
    )
