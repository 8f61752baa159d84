"""Time limits, callbacks, outputs that the caller provides, and the fast path."""

import os
import queue
import threading
import time
import weakref
from datetime import timedelta

import numpy as np
import pytest

import hvcore


@pytest.fixture(scope="module")
def comm():
    with hvcore.Communicator() as made:
        yield made


def test_allgather_into_an_output(comm):
    own = np.full((comm.rank + 1, 2), comm.rank)
    expected = np.repeat(np.arange(comm.size), np.arange(1, comm.size + 1))
    out = np.zeros((len(expected), 2), own.dtype)
    assert comm.allgather(own, out) is out
    assert (out == expected[:, None]).all()

    outs = [np.zeros_like(out), np.zeros(comm.size, np.float32)]
    outs[1][comm.rank] = comm.rank + 1
    comm.grouped_allgather([own, outs[1][comm.rank :][:1]], outs)
    assert (outs[0] == out).all() and outs[1].tolist() == list(range(1, comm.size + 1))

    with pytest.raises(hvcore.UsageError, match="output"):
        comm.allgather(own, np.zeros((1, 2), own.dtype))
    with pytest.raises(hvcore.UsageError, match="one output for each input"):
        comm.grouped_allgather([own, own], [out])


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_sparse_allreduce(comm, index_type):
    indices = np.array([9, comm.rank, 9], index_type)
    rows = np.array([[1, 2], [comm.rank, 0], [3, 4]], np.float16)
    found, sums = comm.sparse_allreduce(indices, rows, postscale=2)
    assert found.dtype == index_type and found.tolist() == [*range(comm.size), 9]
    assert sums.dtype == np.float16
    assert sums.tolist() == [[2 * r, 0] for r in range(comm.size)] + [
        [8 * comm.size, 12 * comm.size]
    ]
    found, means = comm.sparse_allreduce(indices[:1], rows[:1], op=hvcore.ReduceOp.AVERAGE)
    assert (found.tolist(), means.tolist()) == ([9], [[1, 2]])


def test_the_other_ranks_hear_of_bad_sparse_indices(comm):
    indices = np.zeros(1, np.float32 if comm.rank == 0 else np.int64)
    expected = hvcore.UsageError if comm.rank == 0 else hvcore.MismatchError
    with pytest.raises(expected, match="int32 or int64"):
        comm.sparse_allreduce(indices, np.ones((1, 2)))


def test_a_wait_with_a_time_limit_leaves_the_call_pending(comm):
    values = np.ones(3)
    if comm.rank == 0:
        request = comm.allreduce_async(values, name="late")
        for limit in (0, 0.06, timedelta(milliseconds=1)):
            with pytest.raises(TimeoutError, match="pending") as caught:
                request.wait(timeout=limit)
            assert isinstance(caught.value, hvcore.WaitTimeoutError)
        for limit in (-1, float("nan")):
            with pytest.raises(hvcore.UsageError, match="timeout"):
                request.wait(timeout=limit)
    comm.barrier()
    if comm.rank != 0:
        request = comm.allreduce_async(values, name="late")
    assert request.wait(timeout=float("inf")).tolist() == [comm.size] * 3


def test_callbacks_run_in_any_order_without_a_wait_or_a_thread_each(comm):
    count = 500
    results, threads = queue.SimpleQueue(), set()

    def note(request):
        threads.add(threading.current_thread())
        results.put(request.wait(timeout=0)[0])

    last = comm.recv_async(np.zeros(1), comm.rank, name="last")
    last.add_done_callback(lambda request: results.put("last"))
    for index in np.random.default_rng(comm.rank).permutation(count):
        comm.allreduce_async(np.array([index]), name=f"c{index}").add_done_callback(note)
    sums = [results.get(timeout=60) for _ in range(count)]
    assert sorted(sums) == [comm.size * index for index in range(count)]
    assert len(threads) < count / 5
    comm.send(np.zeros(1), comm.rank, name="last")
    assert results.get(timeout=60) == "last"
    last.add_done_callback(lambda request: results.put("again"))
    assert results.get(timeout=60) == "again"


def test_a_callback_may_wait_for_a_later_callback(comm):
    def chain(depth):
        done = queue.SimpleQueue()
        request = comm.allreduce_async(np.ones(1), name=f"depth {depth}")
        request.add_done_callback(lambda r: done.put(r.wait()[0] + (depth and chain(depth - 1))))
        return done.get(timeout=60)

    assert chain(5) == 6 * comm.size


def test_a_callback_gets_the_error_and_its_own_is_logged(comm, caplog):
    errors = queue.SimpleQueue()

    def keep_error(request):
        with pytest.raises(hvcore.MismatchError) as caught:
            request.wait()
        errors.put(caught.value)

    request = comm.allreduce_async(np.ones(comm.rank + 1))
    request.add_done_callback(lambda _: 1 / 0)
    request.add_done_callback(keep_error)
    assert "shape" in str(errors.get(timeout=60))
    deadline = time.monotonic() + 60
    while "ZeroDivisionError" not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_callbacks_need_the_progress_thread():
    config = hvcore.Config()
    config.background_thread = False
    with hvcore.Communicator(config) as comm:
        request = comm.barrier_async()
        with pytest.raises(hvcore.UsageError, match="background_thread"):
            request.add_done_callback(print)
        request.wait()


def test_blocking_calls_take_the_fast_path():
    with hvcore.Communicator(rank=0, size=1) as alone:
        assert os.environ["HVCORE_SIZE"] != "1"
        alone.allreduce(np.ones(2))
        alone.barrier()
        assert alone._native.fast_path_calls() == 2
        alone.allreduce_async(np.ones(2)).wait()
        assert alone._native.fast_path_calls() == 2


def test_a_call_whose_object_dies_goes_on_without_blocking(comm):
    """Ctrl-C can come just as the native module returns the object, and then destroys it."""
    incoming = np.zeros(1)
    comm._blocking._submitter.recv(incoming, comm.rank, "orphan", 0)
    watched = weakref.ref(incoming)
    comm.send(np.ones(1), comm.rank, name="orphan")
    comm.send(np.ones(1), comm.rank, name="later")
    comm.recv(np.ones(1), comm.rank, name="later")
    assert incoming[0] == 1
    del incoming
    comm.barrier()
    assert watched() is None
