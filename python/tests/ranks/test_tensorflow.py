import importlib
import pickle
import time

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import hvcore
import hvcore.tensorflow as hvd
from hvcore.tensorflow import _graph
from hvcore.tensorflow.compression import FP16Compressor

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


@eagerly_and_in_a_graph
def test_second_derivatives_and_the_types_of_gradients(mode):
    def derivatives(own):
        with tf.GradientTape() as outer:
            outer.watch(own)
            with tf.GradientTape(persistent=True) as inner:
                inner.watch(own)
                cube = hvd.allreduce(own) ** 3
                exchanged = hvd.alltoall(own)
                share = hvd.reducescatter(own, op=hvd.Sum, prescale_factor=0.1)
            first = inner.gradient(cube, own)
        of_alltoall = inner.gradient(exchanged, own, tf.ones([SIZE], tf.float32))
        return outer.gradient(first, own), of_alltoall, inner.gradient(share, own)

    second, of_alltoall, of_share = mode(derivatives)(tf.fill([SIZE], np.float64(RANK + 1)))
    assert_allclose(second, [6 * MEAN_WEIGHT] * SIZE)
    assert_array_equal(of_alltoall, [1] * SIZE)
    assert_allclose(of_share, [0.1 * SIZE] * SIZE, 1e-15)


def test_gradients_through_a_branch_within_a_loop():
    def body(index, own):
        return index + 1, tf.cond(index > 0, lambda: hvd.allreduce(own, op=hvd.Sum), lambda: own)

    @tf.function(autograph=False)
    def gradient(own):
        with tf.GradientTape() as tape:
            tape.watch(own)
            _, result = tf.while_loop(lambda index, _: index < 3, body, (0, own))
        return tape.gradient(result, own)

    assert gradient(tf.constant(1.0)) == SIZE**2


@eagerly_and_in_a_graph
def test_integer_slices_and_complex_numbers(mode):
    def step():
        indices = tf.constant([0, 0, RANK + 1], tf.int64 if RANK else tf.int32)
        slices = tf.IndexedSlices(
            tf.constant([201, 1, 7], tf.uint8), indices, tf.constant([SIZE + 1])
        )
        number = tf.constant([RANK + 2j])
        return hvd.allreduce(slices), hvd.allreduce(number), hvd.allgather(number)

    slices, mean, gathered = mode(step)()
    assert slices.dtype == tf.uint8
    assert_array_equal(tf.convert_to_tensor(slices), [202] + [7 // SIZE] * SIZE)
    assert_array_equal(mean, [MEAN_WEIGHT - 1 + 2j])
    assert_array_equal(gathered, np.arange(SIZE) + 2j)


@eagerly_and_in_a_graph
def test_compressors(mode):
    class Rounding(FP16Compressor):
        @staticmethod
        def compress(tensor):
            return tf.cast(tf.round(tensor), tf.int32), tensor.dtype

    def step():
        own = tf.fill([SIZE], 1 + 2.0**-12)
        choices = hvd.Compression.none, hvd.Compression.fp16, hvcore.Compression.BFLOAT16, Rounding
        return [
            (hvd.allreduce(own, compression=each)[0], hvd.reducescatter(own, "", each)[0])
            for each in choices
        ]

    assert_array_equal(mode(step)(), [[1 + 2.0**-12] * 2, [1, 1], [1, 1], [1, 1]])
    half, context = hvd.Compression.fp16.compress(tf.ones([1], tf.float64))
    assert half.dtype == tf.float16
    assert hvd.Compression.fp16.decompress(half, context).dtype == tf.float64


def test_names_do_not_collide_in_nested_and_reused_functions():
    class Head(tf.Module):
        @tf.function(autograph=False)
        def __call__(self, own):
            return hvd.allreduce(own, op=hvd.Sum) + hvd.allreduce(own, op=hvd.Sum, name="head")

    first, second = Head(), Head()

    @tf.function(autograph=False)
    def step(own):
        # The first call's input comes late on one rank, so that only the program orders the calls.
        late = tf.numpy_function(lambda x: time.sleep(0.01 * RANK) or x, [own], own.dtype, False)
        heads = [first(tf.ensure_shape(late, [])), second(2 * own), first(3 * own)]
        loop = tf.map_fn(second, own * tf.range(4, 8), parallel_iterations=4)
        return tf.concat([heads, loop], 0)

    for own in range(5):
        assert_array_equal(step(tf.constant(own)), 2 * SIZE * own * np.arange(1, 8))


def test_name_scopes_count_unless_they_are_ignored():
    @tf.function(autograph=False)
    def step():
        results = {}
        for scope, own in [("a", 1.0), ("b", 2.0)][:: -1 if RANK else 1]:
            with tf.name_scope(scope):
                results[scope] = hvd.allreduce(own, name="mean")
        with tf.name_scope(f"rank{RANK}"):
            results["c"] = hvd.broadcast(3.0 + RANK, 0, "mean", True)
        return results

    assert step() == {"a": 1, "b": 2, "c": 3}


@eagerly_and_in_a_graph
def test_any_variable_is_broadcast(mode):
    def variables_of(rank):
        return [
            tf.Variable(rank == 1),
            tf.Variable(b"\0" * (rank + 1)),
            tf.Variable([b"a\0", b"b" * rank]),
            tf.Variable([rank + 1j]),
            tf.Variable(tf.constant([rank], tf.bfloat16)),
            tf.Variable(tf.constant([2**63 + rank], tf.uint64)),
            tf.Variable(tf.constant([rank], tf.qint8)),
            tf.Variable(tf.cast([float(rank)], tf.dtypes.experimental.float8_e4m3fn)),
            tf.Variable(tf.zeros([0, 2])),
            tf.Variable(tf.range(rank + 1), shape=tf.TensorShape(None)),
            tf.keras.Variable(np.float32([rank])),
            tf.random.Generator.from_seed(rank).state,
        ]

    def contents(variables):
        return [repr(each.numpy()) for each in variables]

    variables = variables_of(RANK)
    mode(lambda: hvd.broadcast_variables(variables, 1, inplace=True))()
    assert contents(variables) == contents(variables_of(1))
    [returned] = hvd.broadcast_([tf.Variable(RANK)], 1, "named")
    assert returned.numpy() == 1


@eagerly_and_in_a_graph
def test_errors_of_a_run_are_those_of_tensorflow(mode):
    variables = [tf.Variable(0.0) for _ in range(RANK + 1)]
    disagreement, bad_argument = tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError
    for call, error, text in [
        (lambda: hvd.allreduce(tf.zeros([RANK + 1])), disagreement, "shape"),
        (lambda: hvd.broadcast_variables(variables, 0), disagreement, "0 has 1, and rank 1 has 2"),
        (lambda: hvd.broadcast(1.0, SIZE), bad_argument, "root_rank"),
        (lambda: hvd.alltoall(tf.ones([1]), [1] * SIZE), bad_argument, "splits"),
        (lambda: hvd.size_op(7), bad_argument, "no process set"),
    ]:
        function = mode(call)
        for _ in range(2):
            with pytest.raises(error, match=text):
                function()
    assert mode(lambda: hvd.allreduce(1.0))() == 1


def test_eager_errors_are_also_those_of_hvcore():
    with pytest.raises(hvcore.MismatchError) as caught:
        hvd.allreduce(tf.zeros([RANK + 1]))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (caught.type, caught.value.message)
    with pytest.raises(hvcore.UsageError, match="compress and decompress"):
        hvd.allreduce(1.0, compression="fp16")
    with pytest.raises(hvcore.UsageError, match="pass process_set="):
        hvd.allgather([1.0], None, hvd.global_process_set)
    for error in NotImplementedError, ValueError, hvd.HorovodInternalError:
        with pytest.raises(error, match="Average or Sum"):
            hvd.reducescatter([1.0], op=hvd.Max)


def test_what_cannot_work_is_refused_at_once():
    with tf.Graph().as_default(), pytest.raises(hvcore.UsageError, match="graph for a Session"):
        hvd.allreduce(tf.ones([2]))
    for call, text in [
        (tf.function(lambda: hvd.allreduce(1.0), jit_compile=True), "jit_compile=False"),
        (tf.function(lambda: hvd.join()), "call it after the function"),
        (lambda: hvd.broadcast_variables([tf.ones([1])], 0), "expected variables"),
        (lambda: hvd.broadcast_global_variables(0), "broadcast_variables"),
        (lambda: hvd.BroadcastGlobalVariablesHook(0), "TensorFlow 1"),
        (lambda: hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer()), "Keras optimizer"),
    ]:
        with pytest.raises(hvcore.UsageError, match=text):
            call()
    with pytest.raises(ImportError, match="data service"):
        importlib.import_module("hvcore.tensorflow.data.compute_service")


def test_a_thread_that_cannot_report_fails_the_operation(monkeypatch):
    step = tf.function(lambda: hvd.allreduce(1.0, name="unreported"), autograph=False)
    assert step() == 1
    queue = _graph.channel(hvd.global_process_set, "allreduce.unreported").finished
    monkeypatch.setattr(queue, "enqueue", None)
    with pytest.raises(tf.errors.OpError, match="closed"):
        step()


def test_objects_take_their_arguments_in_either_order():
    everyone = hvd.global_process_set
    first = hvd.add_process_set([0])
    name = f"rank {RANK}"
    assert hvd.broadcast_object(RANK, 1, None, "name", everyone) == 1
    assert hvd.broadcast_object_fn(1, session=None)(RANK) == 1
    if RANK == 0:
        assert hvd.broadcast_object(name, 0, "name", first) == name
        assert hvd.allgather_object(RANK, None, first) == [0]
    assert hvd.allgather_object(RANK, *["name"] if RANK else [None, "name"]) == list(RANKS)

    @tf.function(autograph=False)
    def queries():
        of_set = [op(first.process_set_id) for op in (hvd.size_op, hvd.process_set_included_op)]
        of_world = hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()
        return *of_set, *of_world, hvd.process_set_included_op(7)

    assert_array_equal(queries(), [1, RANK == 0, RANK, SIZE, RANK, SIZE, -2])
    hvd.remove_process_set(first)


def test_the_warning_about_average_names_the_script():
    with pytest.warns(DeprecationWarning, match="use op") as caught:
        hvd.allreduce(tf.ones(1), average=True)
    assert [each.filename for each in caught if "use op" in str(each.message)] == [__file__]


def test_the_communicator_never_writes_to_an_immutable_tensor():
    comm, ones = hvd.global_process_set.communicator(), tf.ones(2)
    with pytest.raises(hvcore.UsageError, match="immutable"):
        comm.allreduce(ones)
    assert_array_equal(comm.allreduce(ones, np.empty(2, np.float32)), [SIZE, SIZE])
    assert_array_equal(ones, [1, 1])


def test_elastic_state_resumes_from_disk(tmp_path):
    directory = hvd.broadcast_object(tmp_path)

    def synced(*variables):
        state = hvd.elastic.TensorFlowState(variables, step=0)
        state.write_commits_to(directory)
        state.sync()
        return state

    first = synced(tf.Variable(tf.zeros([20_000])), tf.Variable("old"))
    first.variables[0].assign(tf.ones([20_000]))
    first.variables[1].assign("new")
    first.step = 5
    first.commit()
    second = synced(tf.Variable(tf.zeros([20_000])), tf.Variable(""))
    assert (second.variables[0].numpy() == 1).all()
    assert (second.variables[1].numpy(), second.step) == (b"new", 5)
    with pytest.raises(hvcore.UsageError, match=r"variable 0 is float32 \(3,\) in this program"):
        synced(tf.Variable(tf.zeros([3])), tf.Variable(""))
