"""Checks the callbacks that broadcast, average metrics and set the learning rate."""

import numpy as np
import pytest
from keras_support import (
    IS_KERAS_2,
    ON_TENSORFLOW,
    RANK,
    SIZE,
    Broadcast,
    LossScaleOptimizer,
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
    tensor,
    warning_filters,
)
from numpy.testing import assert_allclose

import hvcore

if ON_TENSORFLOW:
    import tensorflow as tf

pytestmark = warning_filters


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
