"""What was built, and what is in use."""

import importlib

from .._communicator import built_backends, has_nccl
from .._core import Backend
from .world import is_initialized, world


def mpi_built() -> bool:
    return Backend.MPI in built_backends()


def gloo_built() -> bool:
    return Backend.GLOO in built_backends()


def cuda_built() -> bool:
    return has_nccl()


def nccl_built() -> int:
    """NCCL's version code, or 0."""
    return int(importlib.import_module("hvcore._nccl").nccl_version) if has_nccl() else 0


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False


def rocm_built() -> bool:
    return False


def mpi_enabled() -> bool:
    return is_initialized() and world().backend in (Backend.MPI, Backend.SHM_AND_MPI)


def gloo_enabled() -> bool:
    return is_initialized() and world().backend in (Backend.GLOO, Backend.SHM_AND_GLOO)


def mpi_threads_supported() -> bool:
    """Whether the script may use MPI beside hvcore, which it always may."""
    return mpi_built()
