"""Tests how ranks are started, interrupted and lost."""

import os
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
from launching import HERE, HVRUN, PYTHON, hvrun, run

import hvcore

SUM = """
import numpy, hvcore
comm = hvcore.Communicator()
print(f"{comm.backend.name} {comm.allreduce(numpy.array(comm.rank + 1))}", flush=True)
"""
needs_mpi = pytest.mark.skipif(hvcore.Backend.MPI not in hvcore.built_backends(), reason="no MPI")


def test_no_framework_is_imported_or_linked():
    loaded = "print(*sys.modules, open('/proc/self/maps').read())"
    printed = run(PYTHON, "-c", f"import sys, hvcore; hvcore.Communicator(); {loaded}").stdout
    assert not [each for each in ("torch", "tensorflow", "keras", "libnccl") if each in printed]


@needs_mpi
@pytest.mark.parametrize("backend", ["shm", "mpi"])
def test_under_mpirun(backend):
    variables = {**os.environ, "HVCORE_BACKEND": backend}
    done = hvrun(2, "--mpi", PYTHON, "-c", SUM, env=variables)
    assert done.stdout.count(f"{backend.upper()} 3") == 2


@pytest.mark.skipif(hvcore.Backend.GLOO not in hvcore.built_backends(), reason="no Gloo")
def test_on_gloo_beside_torchs_own(tmp_path):
    variables = {**os.environ, "HVCORE_BACKEND": "gloo", "HVCORE_RENDEZVOUS_DIR": str(tmp_path)}
    command = ["--network-interface", "lo", PYTHON, "-c", "import torch" + SUM]
    assert hvrun(2, *command, env=variables).stdout.count("GLOO 3") == 2


@pytest.mark.skipif(hvcore.Backend.UCX not in hvcore.built_backends(), reason="no UCX")
def test_ucx_is_preferred_to_gloo(tmp_path):
    variables = {**os.environ, "HVCORE_BACKEND": "auto", "HVCORE_RENDEZVOUS_DIR": str(tmp_path)}
    done = hvrun(2, "--network-interface", "lo", PYTHON, "-c", SUM, env=variables)
    assert done.stdout.count("SHM_AND_UCX 3") == 2


def test_under_torchrun():
    torchrun = [Path(PYTHON).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert run(*torchrun, "--no-python", PYTHON, "-c", SUM).stdout.count("SHM 3") == 2


@needs_mpi
def test_worlds_from_lists_and_mpi4py():
    done = hvrun(3, "--mpi", PYTHON, HERE / "programs/worlds.py")
    assert done.stdout.count("finished") == 3


def test_ctrl_c_ends_a_wait():
    program = """
import hvcore
comm = hvcore.Communicator()
request = comm.barrier_async(name=f"only on {comm.rank}")
try:
    print("waiting", flush=True)
    request.wait()
except (KeyboardInterrupt, hvcore.PeerError) as error:
    print(type(error).__name__)
"""
    command = [HVRUN, "-np", "2", PYTHON, "-c", program]
    # A shell makes its background jobs ignore SIGINT, and the ranks would inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as job:
        while "waiting" not in job.stdout.readline() or "waiting" not in job.stdout.readline():
            assert job.poll() is None
        job.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in job.communicate(timeout=30)[0]


def test_an_uncaught_exception_reaches_the_other_ranks():
    program = "import hvcore; comm = hvcore.Communicator(); 1 / comm.rank; comm.barrier()"
    done = hvrun(2, PYTHON, "-c", program, status=1)
    assert "PeerError: rank 0 left: ZeroDivisionError" in done.stderr


def test_elastic_training_loses_a_rank_and_no_sample():
    done = hvrun(3, "--min-np", "2", PYTHON, HERE / "programs/elastic.py")
    assert done.stdout.count("finished") == 2
    assert "rank 0" in done.stderr


def output_after_a_loss_in_the_first_sync(make_state, attribute):
    """Rank 0 sets the epoch to 7, rank 2 dies, and the survivors print an attribute of `state`."""
    program = f"""
import os
from hvcore import _horovod as hvd
from hvcore._horovod import elastic
hvd.init()
{make_state}
if hvd.rank() == 0:
    state.epoch = 7
if hvd.rank() == 2:
    os._exit(1)
print("{attribute}", elastic.run(lambda state: state.{attribute})(state))
"""
    return hvrun(3, "--min-np", "2", PYTHON, "-c", program).stdout


def test_a_loss_in_the_first_sync_keeps_what_rank_0_has_loaded():
    make_state = "state = elastic.ObjectState(epoch=0)"
    assert output_after_a_loss_in_the_first_sync(make_state, "epoch").count("epoch 7") == 2


def test_a_custom_state_is_not_saved_before_its_first_sync_and_survives_a_loss_in_it():
    make_state = """
class State(elastic.State):
    epoch = 0
    def save(self):
        assert self.has_synced
        self.saved = self.epoch
    def restore(self):
        self.epoch = self.saved
    def sync(self):
        self.epoch, self.has_synced = hvd.broadcast_object(self.epoch), True
state = State()
"""
    assert output_after_a_loss_in_the_first_sync(make_state, "saved").count("saved 7") == 2


def test_a_daemon_thread_does_not_spoil_the_exit():
    program = """
import hvcore, threading
comm, started = hvcore.Communicator(), threading.Event()
def loop():
    while True:
        request.wait(), request.test(), started.set()
request = comm.barrier_async()
threading.Thread(target=loop, daemon=True).start()
print(started.wait())
"""
    assert hvrun(4, PYTHON, "-c", program).stdout.count("True") == 4
