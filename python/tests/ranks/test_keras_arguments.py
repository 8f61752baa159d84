"""Checks which arguments the Keras interface takes, and which it refuses."""

import numpy as np
import pytest
from keras_support import (
    KINDS,
    ON_TENSORFLOW,
    RANK,
    SIZE,
    array,
    compiled,
    hvd,
    keras,
    network,
    stepper,
    variables,
    warning_filters,
)
from numpy.testing import assert_array_equal

import hvcore

pytestmark = warning_filters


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
