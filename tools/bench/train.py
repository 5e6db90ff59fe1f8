"""Compares local training with Keras on the same network, weights, batch size and rows.

Keras has every known optimization: XLA, many steps per call, batches that are synthesized, encoded and shuffled
in advance, one `fit` for all epochs, and an embedding with only the used buckets. Block-HFL's time is the complete
`train_update` call. Rates count only real rows, although in a later round both also rehearse synthetic rows.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from models.errors import DataError
from models.model import Model
from models.recipe import PRESETS
from models.rows import LabeledRows
from models.training import keras_network
from models.training.numba_trainer import predict_probabilities, prepare_training_plan, train_update
from tools.bench.harness import flop_count
from tools.bench.harness.datasets import load_benchmark_rows
from tools.bench.harness.measurement import (
    BenchmarkComparison,
    compare_samples,
    create_cpu_rate_sampler,
    pin_to_one_core,
    sample_interleaved,
)
from tools.errors import RunError
from tools.traffic.synthetic_rows import generate_rows

BATCH_ROWS = PRESETS["default"].batch_size
MAX_ROWS = 32_768  # limits the benchmark to about a minute on any table
SMALL_ROWS = 1024
LARGE_ROWS = 131_072


def run_benchmark(data_paths: Sequence[Path]) -> list[BenchmarkComparison]:
    with pin_to_one_core() as pinning:
        all_rows, source = load_benchmark_rows(data_paths)
        rows, large_rows = _sample_rows(all_rows, MAX_ROWS), generate_rows(LARGE_ROWS, seed=1)
        default_model, paper_model = (
            Model.create_genesis(PRESETS[name], rows, seed=0) for name in ("default", "paper")
        )
        trained_model = default_model.apply_update(train_update(default_model, rows, seed=0))
        cases = {
            "default network": (default_model, rows, source),
            "default network, later round": (trained_model, rows, source),
            "default network, later round, small": (trained_model, _sample_rows(all_rows, SMALL_ROWS), source),
            "default network, large": (
                Model.create_genesis(PRESETS["default"], large_rows, 0),
                large_rows,
                "generated rows",
            ),
            "paper's CNN": (paper_model, rows, source),
        }
        return [
            comparison
            for case, (model, case_rows, description) in cases.items()
            for comparison in _compare_training(
                case, model, case_rows, f"{description}, {pinning}", include_sgemm=model in (default_model, paper_model)
            )
        ]


def _sample_rows(rows: LabeledRows, max_count: int) -> LabeledRows:
    """Return a seeded sample of complete batches. XLA would compile a partial batch separately."""
    row_count = min(len(rows), max_count) // BATCH_ROWS * BATCH_ROWS
    if not row_count:
        raise DataError(f"The train benchmark needs at least {BATCH_ROWS} rows. Give it a larger table.")
    return rows.select_rows(np.random.default_rng(0).permutation(len(rows))[:row_count])


def _compare_training(
    case: str, model: Model, rows: LabeledRows, source: str, include_sgemm: bool
) -> Iterator[BenchmarkComparison]:
    """Yield the comparison with Keras and, if `include_sgemm`, with the core's sgemm throughput."""
    tf, epochs = keras_network.import_tensorflow(), model.spec.recipe.epochs
    rates, keras_rates, *sgemm_samples = sample_interleaved(
        create_cpu_rate_sampler(len(rows) * epochs, lambda: train_update(model, rows, seed=0)),
        create_cpu_rate_sampler(len(rows) * epochs, _create_keras_workload(model, rows)),
        *[flop_count.create_sgemm_sampler()] * include_sgemm,
    )
    trained_model = model.apply_update(train_update(model, rows, seed=0))
    is_correct = predict_probabilities(trained_model, rows.x).argmax(axis=1) == rows.y
    method = (
        f"{epochs} epochs over {len(rows):,} {source}, batch {BATCH_ROWS}, compiling excluded. "
        f"Block-HFL's training accuracy is then {is_correct.mean():.1%}."
    )
    peer_name = f"Keras {tf.keras.__version__} on TensorFlow {tf.__version__} (jit_compile, steps_per_execution)"
    yield compare_samples(case, "rows/CPU s", rates, peer_name, keras_rates, method)
    if include_sgemm:
        flops_per_row = flop_count.count_flops_per_row(model, rows.x)
        gflops = [rate * flops_per_row / flop_count.GIGA for rate in rates]
        peer_name = f"the faster of NumPy's and TensorFlow's sgemm, side {flop_count.SGEMM_MATRIX_SIZE}"
        method = (
            f"{flops_per_row:,.0f} useful operations a row, over the complete `train_update` call: "
            f"{np.median(gflops) / np.median(sgemm_samples):.0%} of the limit."
        )
        yield compare_samples(f"{case}, arithmetic", "GFLOP/CPU s", gflops, peer_name, sgemm_samples[0], method)


def _create_keras_workload(model: Model, rows: LabeledRows) -> Callable[[], None]:
    """Return a function that trains with Keras, repeating the training plan's first epoch."""
    plan, recipe = prepare_training_plan(model, rows, seed=0), model.spec.recipe
    order, _ = next(plan.iter_epochs())
    step_count = len(order) // BATCH_ROWS
    order = order[: step_count * BATCH_ROWS].reshape(step_count, BATCH_ROWS)
    features, probabilities = plan.build_examples()
    network = keras_network.build_keras_network(model, features, plan.logit_offsets if recipe.balance else None)
    sparse_labels = not len(plan.synthetic_features)
    network.compile_model(
        recipe.learning_rate, sparse_labels=sparse_labels, jit_compile=True, steps_per_execution=step_count
    )
    batch_arrays = network.inputs[order], (rows.y if sparse_labels else probabilities)[order]
    batches = keras_network.import_tensorflow().data.Dataset.from_tensor_slices(batch_arrays).repeat()

    def fit_network() -> None:
        initial_iterations = int(network.keras_model.optimizer.iterations)
        network.keras_model.fit(batches, steps_per_epoch=step_count * recipe.epochs, shuffle=False, verbose=0)
        if int(network.keras_model.optimizer.iterations) - initial_iterations != step_count * recipe.epochs:
            raise RunError("Keras did not take a step for every batch.")

    return fit_network
