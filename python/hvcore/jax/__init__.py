"""Collectives for JAX on the CPU, which work under `jit`, `grad` and `vmap`.

Use it as `import hvcore.jax as hvd`.
"""
# ruff: noqa: F405

from .._horovod import *  # noqa: F403
from . import elastic as elastic
from ._collectives import (
    Compression,
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    exclusive_scan,
    gather,
    reduce,
    reducescatter,
    scan,
    scatter,
)
from ._order import join, remove_process_set, shutdown, synchronize

# This leaves out `elastic`, which would hide that of a package that imports all of this one.
__all__ = [
    "Adasum", "Average", "Compression", "HorovodInternalError", "Max", "Min", "ProcessSet",
    "Product", "Sum", "add_process_set", "allgather", "allgather_object", "allreduce", "alltoall",
    "barrier", "broadcast", "broadcast_object", "ccl_built", "cross_rank", "cross_size",
    "cuda_built", "ddl_built", "exclusive_scan", "gather", "global_process_set", "gloo_built",
    "gloo_enabled", "init", "is_homogeneous", "is_initialized", "join", "local_rank", "local_size",
    "mpi_built", "mpi_enabled", "mpi_threads_supported", "nccl_built", "rank", "reduce",
    "reducescatter", "remove_process_set", "rocm_built", "scan", "scatter", "shutdown", "size",
    "start_timeline", "stop_timeline", "synchronize",
]  # fmt: skip
