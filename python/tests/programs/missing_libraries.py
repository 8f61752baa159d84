"""Checks that the system is bare, and what the wheel does without MPI, UCX and NCCL."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import numpy as np

import hvcore
from hvcore import Backend
from hvcore._communicator import attach_gpu, connect_and_attach_later
from hvcore._horovod import nccl_built


def error_of(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} has raised no {kind}")


assert Path(hvcore.__file__).resolve().is_relative_to(sys.prefix)
assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "nvcc", "mpirun"]))
for library in "libmpi.so.40", "libmpich.so.12", "libucp.so.0", "libgloo.so.0", "libnccl.so.2":
    assert "No such file" in error_of(OSError, ctypes.CDLL, library)

assert hvcore.built_backends() == sorted(Backend, key=lambda backend: backend.value)
message = error_of(hvcore.UsageError, hvcore.Communicator, backend=Backend.SHM_AND_UCX)
assert "UCX cannot be loaded: libuc" in message, message

if hvcore.has_nccl():
    assert nccl_built() == 0
    message = error_of(hvcore.UsageError, hvcore.Communicator, cuda=True)
    assert "NCCL cannot be loaded: libnccl.so.2" in message, message
    # This is how hvd.init() connects beside a PyTorch for CUDA.
    with connect_and_attach_later(hvcore.Config()) as comm:
        assert comm.allgather(np.arange(2)).tolist() == [0, 1]
        assert "libnccl.so.2" in error_of(hvcore.UsageError, attach_gpu, comm, 0)

# Other hosts may have MPI, so a rank of mpirun must not turn to Gloo on its own.
os.environ.update(
    OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="1"
)
message = error_of(hvcore.UsageError, hvcore.Communicator)
assert "shm+mpi, but MPI cannot be loaded: libmpi" in message, message
print("checked")
