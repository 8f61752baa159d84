"""Horovod's reduction codes and naming."""

import warnings

from .._core import ReduceOp
from .._errors import UsageError

Average, Sum, Adasum, Min, Max, Product = range(6)

_BY_CODE = {
    Average: ReduceOp.AVERAGE,
    Sum: ReduceOp.SUM,
    Adasum: ReduceOp.ADASUM,
    Min: ReduceOp.MIN,
    Max: ReduceOp.MAX,
    Product: ReduceOp.PRODUCT,
}


def chosen_op(op: int | None, average: bool | None = None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise UsageError("give op or average, not both")
    warnings.warn("average is deprecated; use op", DeprecationWarning, stacklevel=3)
    return Average if average else Sum


def reduce_op(op: int) -> ReduceOp:
    if op not in _BY_CODE:
        raise UsageError(f"op is {op!r}; expected Average, Sum, Adasum, Min, Max or Product")
    return _BY_CODE[op]


def call_name(collective: str, name: str | None) -> str:
    """Each collective has names of its own."""
    return f"{collective}.{name}" if name else ""
