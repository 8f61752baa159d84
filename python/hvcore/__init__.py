"""Negotiated, fused collectives and messages for NumPy arrays and any DLPack tensor.

`hvcore.torch`, `hvcore.tensorflow`, `hvcore.keras` and `hvcore.mxnet` offer Horovod's interface,
and `hvcore.jax` has the collectives as functions. The package is also a torch.distributed backend.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._communicator import Communicator, built_backends, has_nccl
from ._core import ANY_RANK, Backend, Compression, Config, ReduceOp, Statistics
from ._core import version as __version__
from ._errors import (
    BackendError,
    CollectiveError,
    CollectiveTimeoutError,
    Error,
    LeftJob,
    MismatchError,
    PeerError,
    ResourceError,
    UsageError,
    WaitTimeoutError,
)
from ._membership import Membership
from ._request import Request

__all__ = [
    "ANY_RANK",
    "Backend",
    "BackendError",
    "CollectiveError",
    "CollectiveTimeoutError",
    "Communicator",
    "Compression",
    "Config",
    "Error",
    "LeftJob",
    "Membership",
    "MismatchError",
    "PeerError",
    "ReduceOp",
    "Request",
    "ResourceError",
    "Statistics",
    "UsageError",
    "WaitTimeoutError",
    "__version__",
    "built_backends",
    "has_nccl",
    "run",
]

# The package hvcore.run can be called. It is imported on first use, since ranks do not need it.
if TYPE_CHECKING:
    from .run import run
else:

    def __getattr__(name: str) -> Any:
        if name == "run":
            return import_module(".run", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
