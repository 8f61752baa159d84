"""Checks KerasState and its callbacks. The last test shrinks the world."""

import numpy as np
import pytest
from keras_support import (
    ON_JAX,
    RANK,
    SIZE,
    assert_same,
    compiled,
    each_kind,
    fit,
    hvd,
    keras,
    network,
    tensor,
    warning_filters,
)
from numpy.testing import assert_allclose

pytestmark = warning_filters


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
