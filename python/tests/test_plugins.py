"""Tests that a source install loads MPI, UCX and Gloo only when they are used."""

import pytest
from launching import HERE, PYTHON, hvrun, run

import hvcore

pytestmark = pytest.mark.skipif(
    set(hvcore.built_backends()) != set(hvcore.Backend), reason="a backend was not built"
)


def test_shared_memory_loads_no_other_library():
    script = "import hvcore; hvcore.Communicator(); print(open('/proc/self/maps').read())"
    loaded = run(PYTHON, "-c", script).stdout
    assert "_core" in loaded
    assert not [each for each in ("libmpi", "libuc", "libgloo") if each in loaded]


def test_ucx_leaves_no_signal_handler():
    script = """
import numpy
def caught():
    return [line for line in open("/proc/self/status") if line.startswith("SigCgt")][0].split()[1]
before = caught()
import hvcore
hvcore.Communicator(backend=hvcore.Backend.UCX)
assert "libucs" in open("/proc/self/maps").read()
print((int(caught(), 16) ^ int(before, 16)) & 0x7FFFFFFF)  # The C library uses higher numbers.
"""
    assert run(PYTHON, "-c", script).stdout.strip() == "0"


def test_another_mpi_in_the_process_is_an_error_and_no_crash():
    script = """
import ctypes
ctypes.CDLL("libmpich.so.12", ctypes.RTLD_GLOBAL)
import hvcore
hvcore.Communicator().barrier()
hvcore.Communicator(backend=hvcore.Backend.MPI)
"""
    message = run(PYTHON, "-c", script, status=1).stderr
    assert "UsageError" in message
    assert "libmpich.so.12, but hvcore was built for another MPI" in message


def test_mpi_beside_mpi4py():
    done = hvrun(3, "--mpi", PYTHON, HERE / "programs/beside_mpi4py.py")
    assert done.stdout.count("checked") == 3
