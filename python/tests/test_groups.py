"""Communicators whose group the program describes. The ranks are threads."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hvcore

SIZE = 3


def on_ranks(function):
    with ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(function, range(SIZE), timeout=120))


def sum_of_ranks(**arguments):
    config = hvcore.Config()
    config.start_timeout = 30
    with hvcore.Communicator(config, size=SIZE, **arguments) as comm:
        return comm.backend, comm.allreduce(np.array([comm.rank]))[0]


class ThreadAllgather:
    def __init__(self):
        self.slots = [b""] * SIZE
        self.barrier = threading.Barrier(SIZE, timeout=60)

    def of(self, rank):
        def allgather(own):
            self.slots[rank] = own
            self.barrier.wait()
            gathered = list(self.slots)
            self.barrier.wait()
            return gathered

        return allgather


@pytest.fixture(autouse=True)
def launcher_that_must_be_ignored(monkeypatch):
    monkeypatch.setenv("HVCORE_INTERFACE", "lo")
    monkeypatch.setenv("HVCORE_RANK", "6")
    monkeypatch.setenv("HVCORE_SIZE", "7")


def test_a_job_name_serves_one_host():
    results = on_ranks(lambda rank: sum_of_ranks(rank=rank, job=f"groups {os.getpid()}"))
    assert results == [(hvcore.Backend.SHM, 3)] * SIZE


def test_an_address_chooses_a_network_backend():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    results = on_ranks(lambda rank: sum_of_ranks(rank=rank, job="j", address=address))
    assert results == [(hvcore.Backend.SHM_AND_UCX, 3)] * SIZE


@pytest.mark.parametrize("backend", [None, hvcore.Backend.GLOO])
def test_an_allgather_function(backend):
    shared = ThreadAllgather()
    results = on_ranks(lambda r: sum_of_ranks(rank=r, allgather=shared.of(r), backend=backend))
    assert results == [(backend or hvcore.Backend.SHM, 3)] * SIZE


def test_an_exception_of_the_allgather_function_arrives():
    shared = ThreadAllgather()

    def connect(rank):
        calls = iter([shared.of(rank)] * 2)  # The backend's own call is the third.
        with pytest.raises(StopIteration):
            sum_of_ranks(
                rank=rank, allgather=lambda own: next(calls)(own), backend=hvcore.Backend.GLOO
            )

    on_ranks(connect)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"job": "j"}, "both `rank` and `size`"),
        ({"rank": 2, "size": 2, "job": "j"}, "rank 2 is not in a group of 2"),
        ({"rank": 0, "size": 2}, "needs a job name"),
        ({"rank": 0, "size": 2, "job": "j", "address": "nowhere"}, "expected a host and a port"),
        ({"rank": 0, "size": 2, "address": "a:1", "allgather": list}, "not both"),
        ({"rank": 0, "size": 2, "allgather": lambda own: [own]}, "all 2 ranks, in rank order"),
        ({"rank": 0, "size": 1, "backend": hvcore.Backend.MPI}, "its own launcher"),
    ],
)
def test_a_bad_description_is_refused(arguments, message):
    with pytest.raises(hvcore.UsageError, match=message):
        hvcore.Communicator(**arguments)
