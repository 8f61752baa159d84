"""Compares each rank's results and derivatives with those of one process that has all inputs."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from numpy.testing import assert_allclose, assert_array_equal

import hvcore
import hvcore.jax as hvd

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_checks", True)
jax.config.update("jax_disable_most_optimizations", True)  # This saves time in compiling.

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
RANKS = range(SIZE)
LAST = SIZE - 1
TOTAL = sum(RANKS)
UNEVEN = [2 * rank for rank in RANKS]
SENT = [[(2 * source + target) % 3 for target in RANKS] for source in RANKS]


def values(rank, rows, seed=0):
    return np.random.default_rng([rank, seed]).normal(size=(rows, 2)).astype(np.float32)


def parts(x, counts):
    return np.split(x, np.cumsum(counts)[:-1])


def exchanged(xs, rank, sent):
    return np.concatenate([parts(x, sent[source])[rank] for source, x in enumerate(xs)])


def gathered_on_last(xs, rank):
    return np.concatenate(xs)[: None if rank == LAST else 0]


# Each case has the collective, the rows of each rank, and a rank's result given all inputs.
LINEAR = {
    "average": (hvd.allreduce, [2] * SIZE, lambda xs, r: sum(xs) / SIZE),
    "scaled sum": (
        partial(hvd.allreduce, op=hvd.Sum, prescale_factor=2, postscale_factor=3),
        [2] * SIZE,
        lambda xs, r: 6 * sum(xs),
    ),
    "reduce": (
        partial(hvd.reduce, root_rank=1),
        [2] * SIZE,
        lambda xs, r: sum(xs) / SIZE * (r == 1),
    ),
    "broadcast": (partial(hvd.broadcast, root_rank=1), [2] * SIZE, lambda xs, r: xs[1]),
    "reducescatter": (
        hvd.reducescatter,
        [SIZE + 1] * SIZE,
        lambda xs, r: np.array_split(sum(xs) / SIZE, SIZE)[r],
    ),
    "allgather": (hvd.allgather, [2] * SIZE, lambda xs, r: np.concatenate(xs)),
    "uneven allgather": (
        partial(hvd.allgather, splits=UNEVEN),
        UNEVEN,
        lambda xs, r: np.concatenate(xs),
    ),
    "gather": (partial(hvd.gather, root_rank=LAST), [2] * SIZE, gathered_on_last),
    "uneven gather": (partial(hvd.gather, root_rank=LAST, splits=UNEVEN), UNEVEN, gathered_on_last),
    "scatter": (
        partial(hvd.scatter, root_rank=1),
        [2 * SIZE] * SIZE,
        lambda xs, r: np.split(xs[1], SIZE)[r],
    ),
    "uneven scatter": (
        partial(hvd.scatter, root_rank=0, splits=UNEVEN),
        [sum(UNEVEN)] + [0] * LAST,
        lambda xs, r: parts(xs[0], UNEVEN)[r],
    ),
    "alltoall": (
        hvd.alltoall,
        [2 * SIZE] * SIZE,
        lambda xs, r: exchanged(xs, r, [[2] * SIZE] * SIZE),
    ),
    "uneven alltoall": (
        partial(hvd.alltoall, splits=SENT[RANK], received_splits=[row[RANK] for row in SENT]),
        [sum(row) for row in SENT],
        lambda xs, r: exchanged(xs, r, SENT),
    ),
    "scan": (hvd.scan, [2] * SIZE, lambda xs, r: sum(xs[: r + 1])),
    "exclusive scan": (hvd.exclusive_scan, [2] * SIZE, lambda xs, r: sum(xs[:r], 0 * xs[0])),
}


def transposed(reference, inputs, cotangents):
    """Returns this rank's cotangent, by applying the linear `reference` to each unit vector."""
    result = np.zeros_like(inputs[RANK])
    for index in np.ndindex(result.shape):
        units = [np.zeros_like(each) for each in inputs]
        units[RANK][index] = 1
        result[index] = sum((reference(units, r) * cotangents[r]).sum() for r in RANKS)
    return result


def assert_close(got, wanted):
    def compare(own, expected):
        assert np.shape(own) == np.shape(expected)
        assert_allclose(own, expected, rtol=1e-5, atol=1e-5)

    jax.tree.map(compare, got, wanted)


@contextlib.contextmanager
def failing(pattern):
    """Expects the text in the error of a compiled function, and then in hvcore's own error."""
    with pytest.raises(jax.errors.JaxRuntimeError, match=pattern):
        yield
    with pytest.raises(hvcore.MismatchError, match=pattern):
        hvd.synchronize()


def late(x):
    """Returns `x` as an array that is not ready yet, so that its consumer runs asynchronously."""
    return _slowly(jnp.asarray(x), np.zeros((400, 400), np.float32))


@jax.jit
def _slowly(x, zeros):
    return x + jax.lax.fori_loop(0, 10, lambda _, each: each @ each, zeros)[0, 0]


@pytest.mark.parametrize("name", LINEAR)
def test_results_and_derivatives(name):
    collective, rows, reference = LINEAR[name]
    xs, tangents = ([values(r, rows[r], seed) for r in RANKS] for seed in (0, 1))
    cotangents = [values(r, len(reference(xs, r)), 2) for r in RANKS]
    result, derivative = reference(xs, RANK), reference(tangents, RANK)

    @jax.jit
    def transformed(x, tangent, cotangent):
        pull_back = jax.vjp(collective, x)[1]
        return {
            "jvp": jax.jvp(collective, (x,), (tangent,)),
            "vjp": pull_back(cotangent)[0],
            "vjp of vjp": jax.vjp(pull_back, cotangent)[1]((tangent,))[0],
            "vmap": jax.vmap(collective)(jnp.stack([x, tangent])),
            "pytree": collective({"x": x, "more": [None, tangent]}),
        }

    eager = collective(xs[RANK])
    assert isinstance(eager, jax.Array)
    assert_close(eager, result)
    wanted = {
        "jvp": (result, derivative),
        "vjp": transposed(reference, xs, cotangents),
        "vjp of vjp": derivative,
        "vmap": np.stack([result, derivative]),
        "pytree": {"x": result, "more": [None, derivative]},
    }
    assert_close(transformed(xs[RANK], tangents[RANK], cotangents[RANK]), wanted)


def test_training_matches_one_process():
    def loss(parameters, x, mean):
        hidden = jnp.tanh(x @ parameters["w"] + parameters["b"])
        centered = hidden - mean(hidden.mean(0))  # The gradient goes through a collective too.
        return ((centered - x) ** 2).mean()

    def train(parameters, x, mean):
        @partial(jax.jit, donate_argnums=0)
        def step(parameters):
            gradients = mean(jax.grad(loss)(parameters, x, mean))
            return jax.tree.map(lambda p, g: p - 0.1 * g, parameters, gradients)

        for _ in range(5):
            parameters = step(parameters)
        return parameters

    def initial(rank):
        return {"w": jnp.array(values(rank, 2)), "b": jnp.array(values(rank, 1))}

    data = values(9, 12)
    got = train(hvd.broadcast(initial(RANK), 0), data[RANK::SIZE], hvd.allreduce)
    assert_close(got, train(initial(0), data, lambda tree: tree))
    jax.tree.map(assert_array_equal, got, hvd.broadcast_object(got))


def test_a_pytree_is_one_call():
    comm = hvd.global_process_set.communicator()
    before = comm.stats().calls
    assert hvd.allreduce([np.float32(RANK)] * 50, op=hvd.Sum) == [TOTAL] * 50
    assert comm.stats().calls == before + 1
    assert hvd.allreduce({"nothing": None}) == {"nothing": None}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_element_types(wrap):
    names = ["int8", "uint32", "float16", "bfloat16", "float8_e4m3fn", "complex64"]
    tree = {name: np.full(2, RANK, jnp.dtype(name)) for name in names}
    for name, result in wrap(partial(hvd.allreduce, op=hvd.Sum))(tree).items():
        assert result.dtype == name
        assert_array_equal(np.array(result).astype(complex), [TOTAL] * 2)
    for name, result in wrap(hvd.allgather)(tree).items():
        assert result.dtype == name
        assert_array_equal(np.array(result).astype(complex), np.repeat(RANKS, 2))

    state = wrap(partial(hvd.broadcast, root_rank=1))([jax.random.key(RANK), RANK == 1, RANK + 0.5])
    assert state == [jax.random.key(1), True, 1.5]
    assert state[2].dtype == np.float32 and not state[2].weak_type
    with jax.enable_x64():
        total = wrap(partial(hvd.allreduce, op=hvd.Sum))(np.int64(2**40 + RANK))
        assert total.dtype == np.int64 and int(total) == SIZE * 2**40 + TOTAL


def test_other_reductions_and_compression():
    x = np.float32(RANK + 1)
    ops = hvd.Min, hvd.Max, hvd.Product
    assert [hvd.allreduce(x, op=op) for op in ops] == [1, SIZE, np.prod(np.arange(SIZE) + 1)]
    assert hvd.scan(-x, op=hvd.Min) == -x
    assert_close(hvd.allreduce([np.eye(SIZE)[RANK]], op=hvd.Adasum), [np.ones(SIZE)])
    assert hvd.allreduce(1 + 2**-12, compression=hvd.Compression.bf16) == 1


def test_the_order_is_that_of_the_program():
    """The calls are independent and alike, and the ranks use and delay different ones."""

    @jax.jit
    def calls(zeros):
        results = []
        for number in range(12):
            delay = (zeros + number) @ zeros if number % SIZE == RANK else zeros
            results.append(hvd.allreduce(delay[:40, :40] + number))
        hvd.barrier()
        return results[RANK::SIZE][::-1]

    for _ in range(5):
        got = calls(np.zeros((200, 200), np.float32))
        assert [np.array(each)[0, 0] for each in got] == list(range(12))[RANK::SIZE][::-1]


def test_eager_calls_wait_for_compiled_ones():
    average = jax.jit(hvd.allreduce)
    for slow_rank in RANKS:
        first = average(late(1.0) if slow_rank == RANK else jnp.asarray(1.0))
        second = average(jnp.asarray(2.0))
        assert hvd.allgather_object(RANK) == list(RANKS)
        assert [hvd.allreduce(3.0), second, first] == [3, 2, 1]


def test_threads_with_names():
    def work(number):
        return jax.jit(partial(hvd.allreduce, name=f"thread {number}"))(float(number)).item()

    with ThreadPoolExecutor(2) as pool:
        order = [RANK % 2, 1 - RANK % 2]
        assert list(pool.map(work, order)) == order


def test_control_flow_and_its_gradients():
    def through_scan(x, total):
        return jax.lax.scan(lambda carry, _: (jnp.sin(total(carry)) + x, None), x, length=3)[0]

    def through_cond(x, total):
        return jax.lax.cond(total(x * x).sum() > 0, lambda: total(x) * x, lambda: x)

    def through_checkpoint(x, total):
        return jax.checkpoint(lambda y: jnp.sin(total(y * y)) * y)(x)

    def through_custom_vjp(x, total):
        copy = jax.custom_vjp(lambda y: y)
        copy.defvjp(lambda y: (y, None), lambda _, cotangent: (total(cotangent),))
        return copy(x) * x

    def through_grad(x, total):
        return jax.grad(lambda y: (total(y**2) ** 2 * y).sum())(x)

    @partial(jax.jit, static_argnums=1)
    def run(x, total):
        functions = through_scan, through_cond, through_checkpoint, through_custom_vjp, through_grad
        results = [(f(x, total), jax.grad(lambda y, f=f: f(y, total).sum())(x)) for f in functions]
        return results, jax.lax.while_loop(lambda y: total(y).sum(0) < 20 * len(y), total, x)

    def in_one_process(x):
        return jnp.broadcast_to(x.sum(), x.shape)

    xs = np.linspace(0.2, 0.5, SIZE, dtype=np.float32)
    own = slice(RANK, RANK + 1)
    wanted = jax.tree.map(lambda each: np.array(each)[own], run(xs, in_one_process))
    assert_close(run(xs[own], partial(hvd.allreduce, op=hvd.Sum)), wanted)


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_rank_that_does_not_use_a_result_still_gets_its_gradient(inner):
    def loss(x):
        rows = hvd.gather(x, 0)
        return (rows**2).sum() if RANK == 0 else 0.0

    x = values(RANK, 1)
    assert_close(jax.grad(inner(loss))(x), 2 * x)


def test_gradients_of_a_pytree_with_integers_and_constants():
    def loss(tree):
        total = hvd.allreduce(tree | ({"y": 1.0} if RANK == 0 else {}), op=hvd.Sum)
        return total["x"] * total["count"] + total["y"]

    gradients = jax.grad(loss, allow_int=True)({"x": 1.0, "y": 1.0, "count": 2})
    assert (gradients["x"], gradients["y"]) == (2 * SIZE * SIZE, SIZE * (RANK != 0))
    assert hvd.allreduce(gradients)["count"].dtype == jax.dtypes.float0


def test_rows_that_differ_need_splits_only_when_traced():
    x = np.full(RANK * RANK, RANK, np.float32)
    assert_array_equal(hvd.allgather(x), [r for r in RANKS for _ in range(r * r)])
    with failing("pass splits"):
        jax.jit(hvd.allgather)(x).block_until_ready()
    with pytest.raises(hvcore.MismatchError, match="pass splits"):
        jax.grad(lambda y: hvd.allgather(y).sum())(x)
    with pytest.raises(hvcore.MismatchError, match="the splits"):
        hvd.allgather(np.ones(2), splits=[2 if r == RANK else 1 for r in RANKS])
    with pytest.raises(hvcore.MismatchError, match="splits and received_splits that agree"):
        hvd.alltoall(np.ones(SIZE), splits=[1] * SIZE, received_splits=[SIZE] + [0] * LAST)


def test_mismatches_are_errors():
    with pytest.raises(hvcore.MismatchError, match=r"shape.* \[1\] on rank 0"):
        hvd.allreduce(np.ones(RANK + 1))
    for collective in (hvd.allreduce, partial(hvd.broadcast, root_rank=0)):
        with pytest.raises(hvcore.MismatchError, match=re.escape(f"leaves ['key {RANK}']")):
            collective({f"key {RANK}": 1.0})
        with pytest.raises(hvcore.MismatchError, match=r"leaves|an empty pytree"):
            collective([1.0] * RANK)

    pull_back = jax.vjp(hvd.allreduce, 1.0)[1]
    with pytest.raises(hvcore.MismatchError, match="the transpose" if RANK == 0 else "disagree"):
        (pull_back if RANK == 0 else hvd.allreduce)(jnp.float32(1))


def test_all_ranks_skip_the_same_calls_after_a_failure():
    """JAX raises at once on the other ranks, but rank 0 has dispatched the next call by then."""
    average = jax.jit(hvd.allreduce)
    right, wrong = np.ones((), np.float32), np.ones(RANK + 1, np.float32)
    average.lower(wrong).compile()
    assert average(right) == 1
    results = []
    for x in (late(wrong) if RANK == 0 else wrong, right):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            results.append(average(x))
    for each in results:
        with pytest.raises(jax.errors.JaxRuntimeError, match="ranks disagree"):
            each.block_until_ready()
    with pytest.raises(hvcore.MismatchError, match="ranks disagree"):
        hvd.allreduce(right)
    assert average(2 * right) == hvd.allreduce(2 * right) == 2


def test_process_sets_and_join():
    upper = hvd.add_process_set(range(1, SIZE))
    last = jax.jit(partial(hvd.broadcast, root_rank=LAST, process_set=upper))
    if RANK == 0:
        with pytest.raises(hvcore.UsageError, match="rank 0 is not in"):
            last(1.0)
    else:
        assert last(float(RANK)) == LAST
    assert hvd.remove_process_set(upper)

    total = jax.jit(partial(hvd.allreduce, op=hvd.Sum))
    results = [total({"x": late(1.0)}) for _ in range(RANK)]
    hvd.join()
    assert [each["x"] for each in results] == [LAST - step for step in range(RANK)]


def test_devices():
    second = jax.devices()[1]
    assert hvd.allreduce(jax.device_put(1.0, second)).devices() == {second}
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    sharded = jax.device_put(np.ones(2), jax.NamedSharding(mesh, jax.P("x")))
    for collective in (hvd.allreduce, jax.jit(hvd.allreduce)):
        with pytest.raises(ValueError, match="one CPU device for each rank"):
            collective(sharded)
    with pytest.raises(hvcore.UsageError, match="not on a cuda device"):
        jax.jit(hvd.allreduce).trace(1.0).lower(lowering_platforms=("cuda",))


X = np.ones(SIZE + 1, np.float32)
REFUSED = {
    "Max has no derivative": lambda: jax.grad(partial(hvd.allreduce, op=hvd.Max))(1.0),
    "Adasum would mix": lambda: jax.vmap(partial(hvd.allreduce, op=hvd.Adasum))(X),
    "cannot be traced": lambda: jax.jit(lambda s: hvd.allgather(X, splits=s))([1] * SIZE),
    "numbers of rows": lambda: hvd.allgather(X, splits=[1]),
    "but the splits": lambda: hvd.allgather(X, splits=[1] * SIZE),
    "divided evenly": lambda: hvd.alltoall(X),
    "both splits and received_splits": lambda: hvd.alltoall(X, splits=[1] * SIZE),
    "at least one dimension": lambda: hvd.reducescatter(1.0),
    "random keys": lambda: hvd.allreduce(jax.random.key(0)),
    "sparse arrays": lambda: hvd.allreduce(
        [sparse.BCOO((X[:1], np.zeros((1, 1), int)), shape=(2,))]
    ),
    "root_rank is 9": lambda: hvd.broadcast(X, 9),
    "op is 'sum'": lambda: hvd.allreduce(X, op="sum"),
    "compression is": lambda: hvd.allreduce(X, compression="fp16"),
}


@pytest.mark.parametrize("text", REFUSED)
def test_what_is_refused(text):
    with pytest.raises(hvcore.UsageError, match=text):
        REFUSED[text]()


def test_elastic_training_goes_on_without_a_lost_rank():
    """This comes last, because it shrinks the world."""

    class Left(Exception):
        pass

    @jax.jit
    def step(rows):
        return rows + len(hvd.allgather(rows[None]))

    @hvd.elastic.run
    def train(state):
        while state.step < 4:
            if (RANK, state.step) == (LAST, 2):
                hvd.shutdown()
                raise Left
            state.rows = step(late(state.rows))
            state.step += 1
            state.commit()

    state = hvd.elastic.ObjectState(rows=jnp.float32(RANK), step=0)
    if RANK == LAST:
        with pytest.raises(Left):
            train(state)
        return
    train(state)
    assert (hvd.size(), state.rows) == (LAST, 2 * SIZE + 2 * LAST)
