import time

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import hvcore.tensorflow as hvd

# With one thread, any collective that blocked would hold up all the others.
tf.config.threading.set_inter_op_parallelism_threads(1)
hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
RANKS = range(SIZE)
MEAN_WEIGHT = (SIZE + 1) / 2

eagerly_and_in_a_graph = pytest.mark.parametrize(
    "mode", [lambda body: body, tf.function(autograph=False)], ids=["eager", "graph"]
)


def values(rank, rows=5):
    return np.arange(rows * 2, dtype=np.float32).reshape(rows, 2) + 3 * rank


@eagerly_and_in_a_graph
def test_collectives(mode):
    own = tf.constant(values(RANK))
    results = mode(
        lambda: [
            hvd.allreduce(own),
            tf.cast(hvd.allreduce(tf.cast(own, tf.bfloat16), op=hvd.Max), tf.float32),
            hvd.grouped_allreduce([own, tf.constant(1)], op=hvd.Sum)[1],
            hvd.allgather(own[:RANK]),
            hvd.broadcast(own, 1),
            hvd.reducescatter(own),
            *hvd.alltoall(tf.fill([SIZE * SIZE], RANK), list(RANKS)),
        ]
    )()
    mean = np.mean([values(rank) for rank in RANKS], 0)
    wanted = [
        mean,
        values(SIZE - 1),
        SIZE,
        np.concatenate([values(rank, rank) for rank in RANKS]),
        values(1),
        np.array_split(mean, SIZE)[RANK],
        np.repeat(RANKS, RANK),
        [RANK] * SIZE,
    ]
    for got, each in zip(results, wanted, strict=True):
        assert_array_equal(got, each)
    assert_array_equal(own, values(RANK))


@eagerly_and_in_a_graph
@pytest.mark.parametrize(
    ("collective", "wanted"),
    [
        (hvd.allreduce, [MEAN_WEIGHT] * SIZE),
        (hvd.allgather, [MEAN_WEIGHT] * SIZE),
        (lambda x: hvd.broadcast(x, 1), [MEAN_WEIGHT * (RANK == 1)] * SIZE),
        (hvd.alltoall, [rank + 1 for rank in RANKS]),
        (hvd.reducescatter, [rank + 1 for rank in RANKS]),
    ],
)
def test_gradients(mode, collective, wanted):
    def gradient(own):
        with tf.GradientTape() as tape:
            tape.watch(own)
            loss = tf.reduce_sum(collective(own)) * (RANK + 1)
        return tape.gradient(loss, own)

    assert_allclose(mode(gradient)(tf.ones([SIZE])), wanted)


def test_each_rank_has_its_own_order_of_independent_chains():
    @tf.function
    def step(start):
        results = {}
        for chain in [(index + RANK) % 4 for index in range(4)]:
            first = hvd.allreduce(start + chain, op=hvd.Sum, name=f"first {chain}")
            results[chain] = hvd.allreduce(first, op=hvd.Sum, name=f"second {chain}")
        return [results[chain] for chain in range(4)]

    for start in range(20):
        assert_array_equal(step(tf.constant(start)), (np.arange(4) + start) * SIZE**2)


def test_loops_and_retracing_on_one_rank():
    @tf.function
    def repeat(own):
        total = 0.0
        for _ in tf.range(10):
            total += hvd.allreduce(tf.reduce_mean(own), op=hvd.Sum)
        return total

    for length in (1, 2):
        assert repeat(tf.ones([length if RANK == 0 else 1])) == 10 * SIZE


def test_a_collective_runs_even_where_its_result_is_unused():
    @tf.function
    def step():
        total = hvd.allreduce(1.0, op=hvd.Sum)
        return total if RANK == 0 else tf.constant(float(SIZE))

    assert step() == SIZE


def test_a_mismatch_in_a_graph_is_explained():
    with pytest.raises(tf.errors.OpError, match="shape"):
        tf.function(lambda: hvd.allreduce(tf.zeros([RANK + 1])))()


@eagerly_and_in_a_graph
def test_the_tape_and_broadcast_variables(mode):
    dense, table, unused = (tf.Variable(values(RANK, SIZE)) for _ in range(3))

    def step():
        hvd.broadcast_variables([dense, table], 1)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(dense * dense) * (RANK + 1) + tf.reduce_sum(
                tf.gather(table, [RANK])
            )
        return hvd.DistributedGradientTape(tape).gradient(loss, [dense, table, unused])

    of_dense, of_table, of_unused = mode(step)()
    assert_allclose(of_dense, 2 * values(1, SIZE) * MEAN_WEIGHT)
    assert_allclose(tf.convert_to_tensor(of_table), np.full([SIZE, 2], 1 / SIZE))
    assert of_unused is None


def test_a_run_that_failed_leaves_no_stale_result():
    @tf.function
    def step(value, poison):
        total = hvd.allreduce(value, name="outlasts a failure")
        after = tf.numpy_function(lambda x: time.sleep(0.2) or x, [poison], tf.float32, False)
        return total, tf.debugging.check_numerics(after, "poison")

    step(tf.constant(0.0), tf.constant(0.0))
    if RANK == 0:
        with pytest.raises(tf.errors.InvalidArgumentError):
            step(tf.constant(1.0), tf.constant(np.nan))
    hvd.barrier()
    if RANK != 0:
        step(tf.constant(1.0), tf.constant(0.0))
    hvd.barrier()
    assert [step(tf.constant(x), tf.constant(0.0))[0] for x in (2.0, 3.0)] == [2, 3]
