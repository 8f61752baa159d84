"""Horovod's queries about what this build contains, and which backend is in use."""

import importlib

from .._communicator import built_backends, has_nccl
from .._core import Backend
from .world import is_initialized, world


def mpi_built() -> bool:
    """Returns whether this build contains the MPI backend."""
    return Backend.MPI in built_backends()


def gloo_built() -> bool:
    """Returns whether this build contains the Gloo backend."""
    return Backend.GLOO in built_backends()


def cuda_built() -> bool:
    """Returns whether this build can take CUDA tensors."""
    return has_nccl()


def nccl_built() -> int:
    """Returns the version code of NCCL, or 0 if this build lacks NCCL or cannot load it."""
    try:
        return int(importlib.import_module("hvcore._nccl").nccl_version)
    except ImportError:
        return 0


def ddl_built() -> bool:
    """Returns False, since hvcore has no DDL backend."""
    return False


def ccl_built() -> bool:
    """Returns False, since the Python package is not built with oneCCL."""
    return False


def rocm_built() -> bool:
    """Returns False, since hvcore does not support ROCm."""
    return False


def mpi_enabled() -> bool:
    """Returns whether `init` has chosen a backend that uses MPI."""
    return is_initialized() and world().backend in (Backend.MPI, Backend.SHM_AND_MPI)


def gloo_enabled() -> bool:
    """Returns whether `init` has chosen a backend that uses Gloo."""
    return is_initialized() and world().backend in (Backend.GLOO, Backend.SHM_AND_GLOO)


def mpi_threads_supported() -> bool:
    """Returns whether the script may call MPI itself, which it may in any build with MPI."""
    return mpi_built()
