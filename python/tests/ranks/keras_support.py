"""Loads the Keras that the variables choose, and has what the tests of Keras share."""

import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

IS_KERAS_2 = os.environ.get("TF_USE_LEGACY_KERAS") == "1"
ON_TORCH = os.environ.get("KERAS_BACKEND") == "torch"
ON_JAX = os.environ.get("KERAS_BACKEND") == "jax"
ON_TENSORFLOW = not (ON_TORCH or ON_JAX)

if ON_TENSORFLOW:
    import tensorflow as tf

    import hvcore.tensorflow.keras as hvd

    keras = tf.keras
else:
    sys.modules["tensorflow"] = None  # This makes its import fail.
    import keras

    import hvcore.keras as hvd

if ON_JAX:
    import jax

    jax.config.update("jax_disable_most_optimizations", True)  # This saves time in compiling.

warning_filters = pytest.mark.filterwarnings(
    "ignore:Gradients do not exist", "error:the model's optimizer is not distributed"
)

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
X = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
Y = X.sum(1, keepdims=True)
KINDS = [keras.optimizers, *([keras.optimizers.legacy] if IS_KERAS_2 else [])]
each_kind = pytest.mark.parametrize("optimizers", KINDS, ids=["new", "legacy"][: len(KINDS)])
MODES = ["eager", *(["graph"] if ON_TENSORFLOW else ["stateless"] if ON_JAX else [])]
Broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback
LossScaleOptimizer = keras.mixed_precision.LossScaleOptimizer


def only_if(condition):
    """Leaves a test out where it does not apply, since a skipped test fails CI."""
    return lambda test: test if condition else None


def network(seed, is_built=True):
    def dense(units, activation=None):
        return keras.layers.Dense(units, activation, True, keras.initializers.HeNormal(seed))

    return keras.Sequential([*([keras.Input([3])] if is_built else []), dense(4, "tanh"), dense(1)])


def compiled(model, optimizer, **options):
    model.compile(optimizer, "mse", jit_compile=ON_JAX, **options)
    return model


def fit(model, *callbacks, batch=12, epochs=2, whole=False, **options):
    rank, size = (0, 1) if whole else (RANK, SIZE)
    data = X[rank::size], Y[rank::size]
    fitted = model.fit(*data, batch // size, epochs, 0, list(callbacks), shuffle=False, **options)
    return fitted.history


def array(value):
    return np.array(keras.ops.convert_to_numpy(value) if ON_TORCH else value)


def tensor(value):
    value = np.array(value, np.float32)
    return tf.constant(value) if ON_TENSORFLOW else keras.ops.convert_to_tensor(value)


def variables(count, value=1.0):
    return [keras.layers.Layer().add_weight(**weight_of(value)) for _ in range(count)]


def weight_of(value):
    return {"name": "w", "shape": (3,), "initializer": keras.initializers.Constant(value)}


def stepper(mode, optimizer, weights):
    """Returns a function that applies a list of gradients, of which some may be None."""

    def step(gradients):
        optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))

    def stateless_step(gradients):
        state = [weights, optimizer.variables]
        values = [[each.value for each in group] for group in state]
        for group, new in zip(state, apply(values[1], gradients, values[0]), strict=True):
            for variable, value in zip(group, new, strict=True):
                variable.assign(value)

    run = tf.function(step) if mode == "graph" else step
    if mode == "stateless":
        optimizer.build(weights)
        apply, run = jax.jit(optimizer.stateless_apply), stateless_step
    return lambda *values: run([None if v is None else tensor([v] * 3) for v in values])


def assert_same(got, wanted):
    """Checks that these variables have the same bits on all ranks, and the wanted values."""
    got = [array(each) for each in got]
    for own, first, value in zip(got, hvd.broadcast_object(got), wanted, strict=True):
        assert_array_equal(own, first)
        assert_allclose(own, array(value), atol=1e-5)


def broadcast(model, callback=None):
    callback = callback or Broadcast(0)
    callback.set_model(model)
    callback.on_train_begin()
