"""Compares ranks on shares of a batch with one process on the whole batch."""

import contextlib

import numpy as np
import pytest
from keras_support import (
    IS_KERAS_2,
    MODES,
    ON_JAX,
    ON_TENSORFLOW,
    ON_TORCH,
    RANK,
    SIZE,
    Broadcast,
    LossScaleOptimizer,
    X,
    array,
    assert_same,
    broadcast,
    compiled,
    each_kind,
    fit,
    hvd,
    keras,
    network,
    only_if,
    stepper,
    tensor,
    variables,
    warning_filters,
)
from numpy.testing import assert_allclose

import hvcore

if ON_TENSORFLOW:
    import tensorflow as tf
if ON_TORCH:
    import torch
if ON_JAX:
    import jax
    from jax.experimental import sparse

pytestmark = warning_filters


@contextlib.contextmanager
def counted_reductions():
    calls = []

    def counted(plain):
        return lambda *args, **kwargs: calls.append(1) or plain(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("grouped_allreduce", "grouped_allreduce_async"):
            patch.setattr(hvcore.Communicator, name, counted(getattr(hvcore.Communicator, name)))
        yield calls


@only_if(not ON_JAX)  # It would only take time to compile.
def test_learning_rates_that_come_apart_are_an_error():
    model = compiled(network(0), hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))

    def lower_on_one_rank(epoch, logs):
        model.optimizer.learning_rate.assign(0.1 if RANK else 0.01)

    lowering = keras.callbacks.LambdaCallback(on_epoch_end=lower_on_one_rank)
    with pytest.raises(hvcore.MismatchError, match="different learning rates"):
        fit(model, Broadcast(0), lowering)


@each_kind
def test_fit_save_and_resume(optimizers, tmp_path):
    """The model is not built, the gradients are clipped, and only rank 0 resumes from a file."""
    whole = compiled(network(0), optimizers.Adam(0.01, global_clipnorm=0.5))
    wanted = fit(whole, whole=True)["loss"]
    optimizer = hvd.DistributedOptimizer(optimizers.Adam(0.01, global_clipnorm=0.5))
    model = compiled(network(RANK, is_built=False), optimizer)
    assert_allclose(
        fit(model, Broadcast(0), hvd.callbacks.MetricAverageCallback())["loss"], wanted, 1e-5
    )
    assert_same(model.weights, whole.weights)

    path = str(tmp_path / ("model.keras" if optimizers is keras.optimizers else "model.h5"))
    model.save(path)
    if RANK == 0:
        assert type(keras.models.load_model(path).optimizer) is type(whole.optimizer)
        model = hvd.load_model(path)
    else:
        optimizer = hvd.DistributedOptimizer(optimizers.Adam(0.5, global_clipnorm=0.5))
        model = compiled(network(RANK), optimizer)
    fit(model, Broadcast(0))
    fit(whole, whole=True)
    assert_same(model.weights, whole.weights)


@only_if(not ON_JAX)
def test_a_model_without_call():
    class Trainer(keras.Model):
        def __init__(self, inner, optimizer):
            super().__init__()
            self.inner, self.own_optimizer = inner, optimizer
            self.built = ON_TORCH  # Otherwise fit looks for call() there.

        def train_step(self, data):
            with contextlib.nullcontext() if ON_TORCH else tf.GradientTape() as tape:
                errors = (self.inner(data[0]) - data[1]) ** 2
                loss = errors.mean() if ON_TORCH else tf.reduce_mean(errors)
            weights = self.inner.trainable_weights
            if ON_TORCH:
                gradients = torch.autograd.grad(loss, [each.value for each in weights])
            else:
                gradients = tape.gradient(loss, weights)
            self.own_optimizer.apply_gradients(zip(gradients, weights, strict=True))
            return {"loss": loss}

    whole = Trainer(network(0), keras.optimizers.SGD(0.1, 0.9))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.9))
    model = Trainer(network(RANK, is_built=ON_TORCH), optimizer)
    whole.compile(jit_compile=False)
    model.compile(jit_compile=False)
    fit(whole, whole=True)
    fit(model, Broadcast(0))
    assert_same(model.inner.weights, whole.inner.weights)


@each_kind
@pytest.mark.parametrize("mode", [each for each in MODES if each != "stateless"])
def test_each_rank_has_a_gradient_for_another_variable(optimizers, mode):
    *heads, unused = weights = variables(SIZE + 1)
    decay = {"weight_decay": 0.5} if optimizers is keras.optimizers else {}
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0, **decay))
    stepper(mode, optimizer, weights)(*(r + 1 if r == RANK else None for r in range(SIZE + 1)))
    assert_same(heads, [(0.5 if decay else 1) - (r + 1) / SIZE for r in range(SIZE)])
    assert_same([unused], [1])


def test_ranks_may_pass_only_the_variables_that_they_used():
    heads = variables(SIZE)
    hvd.broadcast_variables(heads, 0)
    own = [(tensor([RANK + 1] * 3), heads[RANK])]
    with pytest.raises(hvcore.MismatchError, match="different variables"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)).apply_gradients(own)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.build(heads)
    optimizer.apply_gradients(own)
    assert_same(heads, [1 - (r + 1) / SIZE for r in range(SIZE)])


@each_kind
@pytest.mark.parametrize("passes", [1, 2])
def test_sparse_gradients(optimizers, passes):
    [weight] = variables(1)
    optimizer = hvd.DistributedOptimizer(optimizers.SGD(1.0), backward_passes_per_step=passes)
    if ON_TORCH:
        gradient = torch.sparse_coo_tensor([[RANK]], [6.0], [3], check_invariants=True)
    elif ON_JAX:
        gradient = sparse.BCOO((tensor([6]), np.array([[RANK]], np.int32)), shape=(3,))
    else:
        gradient = tf.IndexedSlices(tf.constant([6.0]), tf.constant([RANK]), tf.constant([3]))
    for _ in range(2):
        optimizer.apply_gradients([(gradient, weight)])
    assert_same([weight], [[1 - 12 / SIZE * (row < SIZE) for row in range(3)]])


@only_if(ON_JAX)
def test_what_a_stateless_step_refuses():
    for wrap in (lambda optimizer: optimizer, LossScaleOptimizer):
        sgd = wrap(keras.optimizers.SGD())
        with pytest.raises(hvcore.UsageError, match="gradient_accumulation_steps"):
            fit(compiled(network(0), hvd.DistributedOptimizer(sgd, backward_passes_per_step=2)))

    step = stepper("stateless", hvd.DistributedOptimizer(keras.optimizers.SGD()), variables(2))
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        step(*((1, None) if RANK else (None, 1)))
    with pytest.raises(hvcore.MismatchError, match="'w' float32"):
        hvd.synchronize()


@only_if(ON_JAX)
def test_gradient_accumulation_steps_in_a_compiled_loop():
    whole = compiled(network(0), keras.optimizers.Adam(0.01, clipnorm=0.1))
    fit(whole, whole=True)
    adam = keras.optimizers.Adam(0.01, clipnorm=0.1, gradient_accumulation_steps=2)
    model = compiled(network(RANK), hvd.DistributedOptimizer(adam), steps_per_execution=4)
    with counted_reductions() as calls:
        fit(model, Broadcast(0), batch=6)
    assert len(calls) == 4
    assert_same(model.weights, whole.weights)


@only_if(not ON_JAX)
@each_kind
def test_backward_passes_per_step_in_fit(optimizers):
    whole = compiled(network(0), optimizers.Adam(0.01, clipnorm=0.1))
    fit(whole, whole=True)
    optimizer = hvd.DistributedOptimizer(
        optimizers.Adam(0.01, clipnorm=0.1),
        backward_passes_per_step=2,
        average_aggregated_gradients=True,
    )
    model = compiled(network(0), optimizer)
    with counted_reductions() as calls:
        fit(model, batch=6)
    assert len(calls) == int(array(optimizer.iterations)) == 4
    assert_same(model.weights, whole.weights)


def test_backward_passes_for_different_variables():
    weights = variables(3)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    step = stepper("eager", optimizer, weights)
    step(SIZE if RANK == 0 else None, 1, None)
    assert_same(weights, [1, 1, 1])
    step(None, 2, None)
    assert_same(weights, [0, -2, 1])
    if ON_TENSORFLOW:
        step = stepper("graph", optimizer, weights)
        step(1, None, None)
        with pytest.raises(tf.errors.InvalidArgumentError, match="for the same variables"):
            step(None, 1, None)


@only_if(not IS_KERAS_2)
@pytest.mark.parametrize("mode", MODES[-1:] if ON_JAX else MODES)
def test_gradient_accumulation_steps(mode):
    def sgd():
        return keras.optimizers.SGD(0.1, 0.9, clipnorm=3.0, gradient_accumulation_steps=3)

    wanted, weights = variables(3), variables(3)
    plain = stepper(mode if ON_JAX else "eager", sgd(), wanted)
    step = stepper(mode, hvd.DistributedOptimizer(sgd()), weights)
    with counted_reductions() as calls:
        for number in range(6):
            owner = number % SIZE if mode == "eager" else 0
            plain(number + (SIZE - 1) / 2, number, None)
            absent = 0 if mode == "stateless" else None
            step(number + RANK, number * SIZE if owner == RANK else absent, None)
        weights = [array(each) for each in weights]  # This waits for JAX.
    assert len(calls) == 2
    assert_same(weights, wanted)


@each_kind
@pytest.mark.parametrize("order", ["scaled first", "distributed first", "local"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(optimizers, order):
    if order == "scaled first":
        optimizer = hvd.DistributedOptimizer(LossScaleOptimizer(optimizers.SGD(1.0)))
    else:
        optimizer = LossScaleOptimizer(hvd.DistributedOptimizer(optimizers.SGD(1.0)))
    weights = variables(2)
    if order == "local":
        optimizer.register_local_var(weights[1])
    # On JAX, a LossScaleOptimizer of Keras works only through stateless_apply.
    mode = MODES[-1] if order == "distributed first" or ON_JAX else "eager"
    step = stepper(mode, optimizer, weights)
    step(1, np.inf if RANK == 1 else 1)
    assert_same(weights, [1, 1])
    step(RANK * (1 if IS_KERAS_2 else 2**14), 0)  # Keras 3 unscales in apply, by half of 2**15.
    assert_same(weights, [1 - (SIZE - 1) / 2, 1])


def test_compile_adds_loss_scaling():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = compiled(network(0), hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    before = model.get_weights()
    model.train_on_batch(X[:2] * 1e-3, np.full((2, 1), 1e30 if RANK == 1 else 0, np.float32))
    assert_same(model.get_weights(), before)

    scale = model.optimizer.loss_scale if IS_KERAS_2 else model.optimizer.dynamic_scale
    assert array(scale) == 2**14


@each_kind
def test_local_layers(optimizers):
    model = network(RANK)
    shared, local = model.layers
    optimizer = hvd.PartialDistributedOptimizer(optimizers.SGD(1.0, 0.5), local_layers=local)
    step = [(tensor(np.full(each.shape, RANK)), each) for each in model.trainable_weights]
    optimizer.apply_gradients(step)
    assert_same([shared.bias], [-(SIZE - 1) / 2])
    assert_allclose(array(local.bias), -RANK / SIZE, 1e-6)

    callback = Broadcast(0, local_variables=[local.kernel])
    callback.register_local_var(local.bias)
    broadcast(compiled(model, optimizer), callback)
    optimizer.apply_gradients(step)  # The momentum has stayed local too.
    assert_allclose(array(local.bias), -2.5 * RANK / SIZE, 1e-6)
    assert_same([shared.kernel], [array(network(0).weights[0]) - 2.5 * (SIZE - 1) / 2])


def test_a_registered_optimizer_is_saved_under_its_name():
    @keras.utils.register_keras_serializable("tests")
    class Custom(keras.optimizers.SGD):
        pass

    twice = hvd.DistributedOptimizer(hvd.DistributedOptimizer(Custom(1.0), op=hvd.Sum), op=hvd.Sum)
    assert type(keras.optimizers.deserialize(keras.optimizers.serialize(twice))) is Custom
    weights = variables(1)
    stepper("eager", twice, weights)(1)
    assert_same(weights, [1 - SIZE])
