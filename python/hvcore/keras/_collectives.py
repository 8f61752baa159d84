"""Collectives with the signatures of Horovod's Keras modules.

They also take the arguments of `hvcore.tensorflow`'s functions, as release 0.1.0 did.
"""

import functools
from collections.abc import Callable
from typing import Any

from .._horovod.ops import Average, Sum, chosen_op
from ._backend import backend

_TENSORFLOW_ORDER = (
    "value", "average", "device_dense", "device_sparse", "compression", "op", "prescale_factor",
    "postscale_factor", "name", "process_set",
)  # fmt: skip


def _takes_tensor_keyword(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if "tensor" in kwargs:
            args = (kwargs.pop("tensor"), *args)
        return collective(*args, **kwargs)

    return wrapper


def _takes_tensorflow_order(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # TensorFlow has (average, device) after the value, where Keras has (name, average).
        second, third = (*args[1:3], None, None)[:2]
        if isinstance(second, str) or (second is None and not isinstance(third, str)):
            return collective(*args, **kwargs)
        return collective(**dict(zip(_TENSORFLOW_ORDER, args, strict=False)), **kwargs)

    return wrapper


@_takes_tensor_keyword
@_takes_tensorflow_order
def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = backend.Compression.none,
    **options: Any,
) -> Any:
    """Returns the average of `value` over all ranks, or the sum if `average` is false."""
    if op is None and average is not None:
        op, average = Average if average else Sum, None
    return backend.framework.allreduce(
        backend.to_tensor(value),
        name=name,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        op=chosen_op(op, average),
        compression=compression,
        **options,
    )


@_takes_tensor_keyword
def allgather(value: Any, name: str | None = None, **options: Any) -> Any:
    """Returns the rows of all ranks, in rank order. Their number may differ between ranks."""
    return backend.framework.allgather(backend.to_tensor(value), name=name, **options)


@_takes_tensor_keyword
def broadcast(value: Any, root_rank: int, name: str | None = None, **options: Any) -> Any:
    """Returns the `value` of the rank whose global rank is `root_rank`."""
    return backend.framework.broadcast(backend.to_tensor(value), root_rank, name=name, **options)


@_takes_tensor_keyword
def reducescatter(value: Any, name: str | None = None, op: int = Average, **options: Any) -> Any:
    """Reduces `value` over all ranks, and returns this rank's share of its rows."""
    return backend.framework.reducescatter(backend.to_tensor(value), name=name, op=op, **options)
