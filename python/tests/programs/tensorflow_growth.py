"""One rank traces its step alone, and is joined by a second one in the middle of Keras's `fit`."""

import numpy as np
import tensorflow as tf
from gates import NAME, await_turn, let_in

import hvcore.tensorflow.keras as hvd
from hvcore import tensorflow as hvd_tf

INPUTS = np.linspace(-1, 1, 12, dtype="f4").reshape(6, 2)


def new_model(weight, wrap):
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.full([2, 1], weight)])
    model.compile(wrap(tf.keras.optimizers.Adam(0.1)), "mse", jit_compile=False)
    return model


def fit(model, inputs, epochs, *callbacks):
    model.fit(inputs, np.ones([len(inputs), 1]), 6, epochs, 0, list(callbacks), shuffle=False)


hvd.init()
model = new_model(0.5 if NAME == "a" else 7, hvd.DistributedOptimizer)
hvd_tf.broadcast_variables(model.weights, 0)
state = hvd.elastic.KerasState(model, epoch=0)
one = tf.Variable(1.0)


@tf.function(autograph=False)
def count_ranks():
    with tf.GradientTape() as tape:
        loss = one * 1
    return hvd_tf.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [one])[0]


@hvd.elastic.run
def train(state):
    assert count_ranks() == hvd.size()
    fit(
        model,
        INPUTS[hvd.rank() :: hvd.size()],
        4 - state.epoch,
        hvd.elastic.UpdateEpochStateCallback(state),
        tf.keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: state.epoch == 2 and let_in("b")),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
    )


await_turn()
train(state)
alone = new_model(0.5, lambda optimizer: optimizer)
fit(alone, INPUTS, 4)
np.testing.assert_allclose(model.get_weights(), alone.get_weights(), 1e-5)
print("finished on", hvd.size())
