"""Compares ranks on shares of a batch with one process on the whole batch.

test_keras.py in the parent directory runs this with Keras 2, and with Keras 3 on each backend.
"""

import contextlib
import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hvcore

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

if ON_TORCH:
    import torch
if ON_JAX:
    import jax
    from jax.experimental import sparse

    jax.config.update("jax_disable_most_optimizations", True)  # This saves time in compiling.

pytestmark = pytest.mark.filterwarnings(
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


@contextlib.contextmanager
def counted_reductions():
    calls = []

    def counted(plain):
        return lambda *args, **kwargs: calls.append(1) or plain(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("grouped_allreduce", "grouped_allreduce_async"):
            patch.setattr(hvcore.Communicator, name, counted(getattr(hvcore.Communicator, name)))
        yield calls


@only_if(ON_TENSORFLOW)
def test_only_the_root_restores_a_checkpoint_whose_slots_come_late(tmp_path):
    def resumed(optimizer, restores, *callbacks, whole):
        model = compiled(network(0 if restores else 5), optimizer)
        if restores:
            tf.train.Checkpoint(model=model, optimizer=optimizer).read(path).expect_partial()
        fit(model, *callbacks, epochs=1, whole=whole)
        return model.get_weights()

    first = compiled(network(0), keras.optimizers.Adam(0.1))
    fit(first, epochs=1, whole=True)
    path = tf.train.Checkpoint(model=first, optimizer=first.optimizer).write(str(tmp_path / "c"))
    distributed = hvd.DistributedOptimizer(keras.optimizers.Adam(0.1))
    got = resumed(distributed, RANK == 0, Broadcast(0), whole=False)
    for own, wanted in zip(got, resumed(keras.optimizers.Adam(0.1), True, whole=True), strict=True):
        assert_allclose(own, wanted, atol=1e-5)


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


def test_the_broadcast_takes_any_weight_and_warns_of_a_plain_optimizer():
    model = keras.Model()
    model.inner = network(RANK)
    switch = model.add_weight(
        name="switch", shape=(), dtype="bool", initializer="zeros", trainable=False
    )
    switch.assign(RANK == 1)
    if IS_KERAS_2:
        model.lookup = keras.layers.StringLookup()
        model.lookup.adapt([f"word {RANK}"])
    with pytest.warns(UserWarning, match="not distributed"):
        broadcast(compiled(model, keras.optimizers.SGD()), Broadcast(1, "", hvd.global_process_set))
    assert array(switch)
    assert_same(model.inner.weights, network(1).weights)
    if IS_KERAS_2:
        assert model.lookup.get_vocabulary()[1:] == ["word 1"]


@only_if(not IS_KERAS_2)
@pytest.mark.parametrize("scales_loss", [False, True])
def test_the_broadcast_takes_accumulated_gradients_only_if_they_were_reduced(scales_loss):
    sgd = keras.optimizers.SGD(gradient_accumulation_steps=2)
    optimizer = hvd.DistributedOptimizer(LossScaleOptimizer(sgd) if scales_loss else sgd)
    model = compiled(network(0), optimizer)
    optimizer.build(model.trainable_variables)
    sgd.variables[-1].assign([float(RANK)])
    broadcast(model)
    assert array(sgd.variables[-1]) == (0 if scales_loss else RANK)


@each_kind
def test_the_broadcast_takes_the_loss_scale_and_the_learning_rate(optimizers):
    optimizer = LossScaleOptimizer(optimizers.SGD(RANK + 1.0), initial_scale=2.0 + RANK)
    model = compiled(network(0), hvd.DistributedOptimizer(optimizer))
    if RANK == 0 and not IS_KERAS_2:
        optimizer.build(model.trainable_variables)
    broadcast(model)
    scale = optimizer.loss_scale if IS_KERAS_2 else optimizer.dynamic_scale
    assert_same([scale, optimizer.learning_rate], [2, 1])


def test_metrics_that_only_some_ranks_have():
    logs = {"loss": float(RANK), "note": "text", **({"val_loss": 5.0} if RANK == 0 else {})}
    hvd.callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs == {"loss": (SIZE - 1) / 2, "note": "text", "val_loss": 5}
    with pytest.raises(hvcore.MismatchError, match="shape of 'curve'"):
        hvd.callbacks.MetricAverageCallback().on_epoch_end(0, {"curve": np.ones(RANK + 1)})


def test_warm_up_then_a_schedule_and_the_best_checkpoint(tmp_path):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.01, 0.9))
    model = compiled(network(0), optimizer, steps_per_execution=2)
    rates = []
    note = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: rates.append(array(note.model.optimizer.learning_rate))
    )
    best = hvd.callbacks.BestModelCheckpoint("lr", mode="max", save_weights_only=True)
    with pytest.raises(hvcore.UsageError, match="filepath"):
        best.on_train_begin()
    best.filepath = tmp_path / "{epoch}.weights.h5"
    history = fit(
        model,
        hvd.callbacks.LearningRateWarmupCallback(0.01, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.01, 0.5, start_epoch=2, end_epoch=3),
        hvd.callbacks.LearningRateScheduleCallback(0.01, lambda e: 1 / e, 3, staircase=False),
        note,
        best,
        batch=6,
        epochs=4,
    )
    wanted = np.array([*np.linspace(1 / SIZE, 1, 5)[1:], 0.5, 0.5, 1 / 3, 1 / 3.5]) * 0.01
    assert_allclose(rates, wanted, 1e-6)
    assert_allclose(history["lr"], wanted[1::2], 1e-6)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["1.weights.h5", "2.weights.h5"]


@each_kind
@pytest.mark.parametrize(("corrects", "wanted"), [(True, -1 - 2 * 1.5), (False, -1 - 2.5)])
def test_momentum_correction(optimizers, corrects, wanted):
    model = compiled(network(0), optimizers.SGD(1.0, 0.5))
    step = [(tensor(np.ones(each.shape)), each) for each in model.trainable_weights]
    model.optimizer.apply_gradients(step)
    callback = hvd.callbacks.LearningRateScheduleCallback(1.0, 2, momentum_correction=corrects)
    callback.set_model(model)
    callback.on_train_batch_begin(0)
    model.optimizer.apply_gradients(step)
    assert_allclose(array(model.layers[1].bias), wanted)


@each_kind
def test_elastic_state_returns_to_a_commit_within_an_update(optimizers):
    def train(is_interrupted):
        optimizer = hvd.DistributedOptimizer(optimizers.Adagrad(0.1), backward_passes_per_step=2)
        model = compiled(network(RANK), optimizer)
        state = hvd.elastic.KerasState(model, step=RANK)
        state.sync()
        weights = model.trainable_weights
        while state.step < 4:
            state.step += 1
            gradients = [tensor(np.full(each.shape, RANK + state.step)) for each in weights]
            optimizer.apply_gradients(zip(gradients, weights, strict=True))
            if state.step == 1:
                state.commit()
            if state.step == 3 and is_interrupted:
                is_interrupted = False
                state.restore()
                state.sync()
        return weights

    assert_same(train(True), train(False))


def test_collectives_take_the_arguments_of_horovod_and_of_the_first_release():
    assert array(hvd.allreduce(1.0, "name", False)) == SIZE
    assert array(hvd.allreduce(1.0, None, False, 2.0)) == 2 * SIZE
    assert array(hvd.allreduce(value=np.float64(RANK))) == (SIZE - 1) / 2
    assert array(hvd.allreduce(tensor=1.0, op=hvd.Sum)) == SIZE
    assert array(hvd.allreduce(1.0, False)) == SIZE
    if ON_TENSORFLOW:
        assert array(hvd.allreduce(1.0, None, "", "", hvd.Compression.fp16, hvd.Sum)) == SIZE
    assert_array_equal(array(hvd.allgather(value=[RANK], name="name")), range(SIZE))
    assert array(hvd.broadcast(RANK, 1, "name")) == 1
    assert array(hvd.broadcast(tensor=RANK, root_rank=1)) == 1
    assert array(hvd.reducescatter(np.arange(SIZE), "name", hvd.Sum)) == [RANK * SIZE]


def test_a_registered_optimizer_is_saved_under_its_name():
    @keras.utils.register_keras_serializable("tests")
    class Custom(keras.optimizers.SGD):
        pass

    twice = hvd.DistributedOptimizer(hvd.DistributedOptimizer(Custom(1.0), op=hvd.Sum), op=hvd.Sum)
    assert type(keras.optimizers.deserialize(keras.optimizers.serialize(twice))) is Custom
    weights = variables(1)
    stepper("eager", twice, weights)(1)
    assert_same(weights, [1 - SIZE])


def test_what_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hvcore.keras._backend.BACKEND", "numpy")
        with pytest.raises(hvcore.UsageError, match="runs on numpy"):
            hvd.DistributedOptimizer(keras.optimizers.SGD())
    with pytest.raises(hvcore.UsageError, match="expected an optimizer of Keras"):
        hvd.DistributedOptimizer("adam")
    with pytest.raises(hvcore.UsageError, match="positive integer"):
        hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=0)
    with pytest.raises(hvcore.UsageError, match="expected a layer"):
        hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=variables(1))
    with pytest.raises(hvcore.UsageError, match="BroadcastGlobalVariablesCallback"):
        hvd.broadcast_global_variables(0)

    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(global_clipnorm=1.0))
    weights = variables(2)
    optimizer.register_local_var(weights[0])
    with pytest.raises(hvcore.UsageError, match="global_clipnorm"):
        stepper("eager", optimizer, weights)(1, 1)

    schedule = keras.optimizers.schedules.CosineDecay(0.1, 9)
    for optimizers in KINDS:
        callback = hvd.callbacks.LearningRateWarmupCallback(0.1)
        callback.set_model(compiled(network(0), optimizers.SGD(schedule)))
        with pytest.raises(hvcore.UsageError, match="is a schedule"):
            callback.on_train_begin()


@each_kind
def test_elastic_state_resumes_from_disk(optimizers, tmp_path):
    directory = hvd.broadcast_object(tmp_path)

    def train_one_epoch(seed):
        model = compiled(network(seed), hvd.DistributedOptimizer(optimizers.Adam(0.01)))
        state = hvd.elastic.KerasState(model)
        state.write_commits_to(directory)
        state.sync()
        fit(model, hvd.elastic.CommitStateCallback(state, 100), epochs=1)
        return model

    whole = compiled(network(0), optimizers.Adam(0.01))
    fit(whole, whole=True)
    train_one_epoch(0)
    for own, wanted in zip(train_one_epoch(1).get_weights(), whole.get_weights(), strict=True):
        assert_allclose(own, wanted, atol=1e-5)


def test_elastic_fit_goes_on_without_a_lost_rank():
    """This comes last, because it shrinks the world. All ranks see the whole batch."""

    def with_seed(model):
        """On JAX, a step that fails also loses the seeds, which are not weights."""
        dropout = [keras.layers.Dropout(0.2, seed=1)] if ON_JAX else []
        return keras.Sequential([keras.Input([3]), *dropout, model])

    whole = compiled(with_seed(network(0)), keras.optimizers.Adam(0.01))
    fit(whole, epochs=3, whole=True)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01))
    model = compiled(with_seed(network(RANK)), optimizer)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    resets = []
    state.register_reset_callbacks([lambda: resets.append((state.epoch, state.batch))])

    class Left(Exception):
        pass

    def leave(batch, logs):
        if RANK == SIZE - 1 and state.epoch == 1:
            hvd.shutdown()
            raise Left

    @hvd.elastic.run
    def train(state):
        callbacks = [
            keras.callbacks.LambdaCallback(on_batch_end=leave),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
        ]
        fit(model, *callbacks, epochs=3 - state.epoch, whole=True)

    if RANK == SIZE - 1:
        with pytest.raises(Left):
            train(state)
        return
    train(state)
    assert (hvd.size(), state.epoch, resets) == (SIZE - 1, 3, [(1, 0)])
    assert_same(model.weights, whole.weights)
