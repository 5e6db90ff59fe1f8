"""Selects the code that trains or scores a network. Numba and TensorFlow are imported only when they are needed."""

from collections.abc import Callable

from models import plugins
from models.arrays import FloatArray
from models.model import Model
from models.recipe import COMPILED_NETWORKS, NetworkName, TrainerName
from models.runtimes import numpy_sequence
from models.weights import Weights


def get_train_function(network: NetworkName, trainer: TrainerName = "numba") -> Callable[..., Weights]:
    """Return the `train_update` of `trainer`, or that of Keras if `network` has no kernels."""
    if trainer == "keras" or network not in COMPILED_NETWORKS:
        from models.training import keras_trainer

        return keras_trainer.train_update
    from models.training import numba_trainer

    return numba_trainer.train_update


def predict_probabilities(model: Model, x: FloatArray) -> FloatArray:
    """Return each raw row's class probabilities, for any network."""
    network = model.spec.recipe.network
    if network in COMPILED_NETWORKS:
        from models.training import numba_trainer

        return numba_trainer.predict_probabilities(model, x)
    if network == "plugin":
        return plugins.get_network_plugin().predict_probabilities(model, x)
    return numpy_sequence.predict_probabilities(model, x)
