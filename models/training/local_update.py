"""Trains and encodes an agent's update for one round."""

import time
from dataclasses import replace

import numpy as np
from msgspec import structs

from models.aggregation import fedavg, update_file
from models.model import Model
from models.recipe import TrainerName
from models.rows import LabeledRows
from models.training import backends


def train_local_update(
    model: Model, rows: LabeledRows, seed: int, round: int, trainer: TrainerName = "numba"
) -> tuple[bytes, float]:
    """Return the encoded update, which is deterministic in the arguments, and the training time in seconds."""
    from models.training import disclosure

    recipe = model.spec.recipe
    train_update = backends.get_train_function(recipe.network, trainer)
    start_time = time.perf_counter()
    round_seed = int(np.random.SeedSequence([seed, round]).generate_state(1)[0])
    if recipe.annealing_rounds:
        round_recipe = structs.replace(recipe, learning_rate=recipe.compute_learning_rate(round))
        model = replace(model, spec=structs.replace(model.spec, recipe=round_recipe))
    if recipe.network == "buckets" and not recipe.unlimited_disclosure:
        rows = disclosure.replace_private_cells(rows, np.random.default_rng([round_seed, 1]))
        update = train_update(model, rows, round_seed, disclosure.find_attack_buckets(rows))
    else:
        update = train_update(model, rows, round_seed)
    data = update_file.encode_update(fedavg.attach_row_count(update, len(rows), recipe), recipe.quantize)
    return data, time.perf_counter() - start_time
