import keras
import numpy as np
from numpy.testing import assert_allclose

import hvcore.keras as hvd

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
X = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
Y = X.sum(1)


def compiled(seed, optimizer):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(optimizer, "mse", jit_compile=False)
    return model


def fit(model, rank, size, *callbacks):
    own = slice(rank, None, size)
    return model.fit(X[own], Y[own], 12 // size, 3, 0, list(callbacks), shuffle=False).history


def test_matches_one_process_and_saves_the_plain_optimizer(tmp_path):
    whole = compiled(0, keras.optimizers.Adam(0.01))
    model = compiled(RANK, hvd.DistributedOptimizer(keras.optimizers.Adam(0.01)))
    callbacks = (
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    )
    assert_allclose(fit(model, RANK, SIZE, *callbacks)["loss"], fit(whole, 0, 1)["loss"], 1e-5)
    for got, wanted in zip(model.get_weights(), whole.get_weights(), strict=True):
        assert_allclose(got, wanted, atol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras").optimizer
    assert type(loaded) is keras.optimizers.Adam
    assert int(loaded.iterations) == 6


def test_warm_up():
    model = compiled(0, hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.9)))
    rates = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: rates.append(float(model.optimizer.learning_rate))
    )
    fit(model, RANK, SIZE, hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2), note)
    assert_allclose(rates, [*np.linspace(0.1 / SIZE, 0.1, 5)[1:], 0.1, 0.1], 1e-6)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = compiled(0, hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
    finally:
        keras.config.set_dtype_policy("float32")
    before = model.get_weights()[0]
    model.train_on_batch(X[:2] * 1e-3, np.full(2, 1e30 if RANK == 1 else 0))
    assert_allclose(model.get_weights()[0], before)
