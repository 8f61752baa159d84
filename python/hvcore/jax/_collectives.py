"""The collectives, as functions from a pytree of arrays to a new one with the same structure.

Every rank of the process set must make the same calls in the same order. `name` appears in errors
and timelines, and keeps the calls of different threads apart. `root_rank` is a global rank.
`splits` has a number of rows for each rank, which must be known when the function is traced.
"""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import jax

from .. import _core
from .._errors import UsageError
from .._horovod.ops import Average, Sum, reduce_op
from .._horovod.world import ProcessSet, global_process_set
from . import _operations as operations
from ._operations import Counts
from ._pytrees import apply

Splits = Iterable[SupportsIndex] | None


class Compression:
    """The types to which `allreduce` can convert floating-point arrays for their transfer."""

    none = _core.Compression.NONE
    fp16 = _core.Compression.FLOAT16
    bf16 = _core.Compression.BFLOAT16
    int8 = _core.Compression.INT8


def check_compression(compression: object) -> None:
    if not isinstance(compression, _core.Compression):
        raise UsageError(f"compression is {compression!r}; expected a member of hvd.Compression")


def _counts(splits: Splits, process_set: ProcessSet, argument: str = "splits") -> Counts | None:
    if splits is None:
        return None
    try:
        counts = tuple(map(operator.index, splits))
    except jax.errors.TracerIntegerConversionError:
        raise UsageError(
            f"{argument} decides the shape of the result, so it cannot be traced; "
            "pass Python integers, for instance as a static argument of jit"
        ) from None
    size = process_set.communicator().size
    if len(counts) != size or min(counts) < 0:
        raise UsageError(f"{argument} is {list(counts)}; expected {size} numbers of rows")
    return counts


def _root(root_rank: int, process_set: ProcessSet) -> int:
    process_set.communicator()  # This says so if the set has no ranks yet.
    return process_set.place_of(operator.index(root_rank))


def _check_rows(rows: int, expected: int, counts: Counts) -> None:
    if rows != expected:
        raise UsageError(f"an array has {rows} rows, but the splits {list(counts)} need {expected}")


def _gathered_rows(rows: int, counts: Counts | None, process_set: ProcessSet) -> int:
    comm = process_set.communicator()
    if counts is None:
        return rows * comm.size
    _check_rows(rows, counts[comm.rank], counts)
    return sum(counts)


def _equal_share(rows: int, process_set: ProcessSet) -> int:
    size = process_set.communicator().size
    if rows % size:
        raise UsageError(f"{rows} rows cannot be divided evenly among {size} ranks; pass splits")
    return rows // size


def allreduce(
    tree: Any,
    *,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    compression: _core.Compression = Compression.none,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the reduction of each array over all ranks, from one fused call.

    The inputs are multiplied by `prescale_factor`, and the results by `postscale_factor`.
    """
    check_compression(compression)
    factors = float(prescale_factor), float(postscale_factor)
    operation = operations.Allreduce(reduce_op(op), *factors, compression)
    return apply(operation, tree, name, process_set)


def reduce(
    tree: Any,
    root_rank: int,
    *,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the reduction of each array on rank `root_rank`, and zeros on the other ranks."""
    operation = operations.Reduce(_root(root_rank, process_set), reduce_op(op))
    return apply(operation, tree, name, process_set)


def reducescatter(
    tree: Any,
    *,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Reduces each array over all ranks, and returns this rank's share of its rows.

    If the rows do not divide evenly, each of the lowest ranks gets one more.
    """
    comm = process_set.communicator()

    def share(rows: int) -> int:
        return len(range(comm.rank, rows, comm.size))

    operation = operations.Reducescatter(reduce_op(op))
    return apply(operation, tree, name, process_set, result_rows=share)


def scan(
    tree: Any,
    *,
    op: int = Sum,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the reduction of each array over the ranks from 0 up to this one."""
    return apply(operations.Scan(is_exclusive=False, op=reduce_op(op)), tree, name, process_set)


def exclusive_scan(
    tree: Any,
    *,
    op: int = Sum,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the reduction of each array over the lower ranks. Rank 0 gets `op`'s identity."""
    return apply(operations.Scan(is_exclusive=True, op=reduce_op(op)), tree, name, process_set)


def broadcast(
    tree: Any,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the arrays of rank `root_rank`. The others pass arrays of the same shapes."""
    return apply(operations.Broadcast(_root(root_rank, process_set)), tree, name, process_set)


def allgather(
    tree: Any,
    *,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the rows of all ranks, in rank order.

    Under `jit` or `grad`, the ranks need equally many rows, or else the same `splits`.
    """
    counts = _counts(splits, process_set)

    def total(rows: int) -> int:
        return _gathered_rows(rows, counts, process_set)

    operation = operations.Allgather(counts)
    return apply(operation, tree, name, process_set, result_rows=total, common_splits=counts)


def gather(
    tree: Any,
    root_rank: int,
    *,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns what `allgather` does on rank `root_rank`, and arrays without rows on the others."""
    root, counts = _root(root_rank, process_set), _counts(splits, process_set)

    def total(rows: int) -> int:
        gathered = _gathered_rows(rows, counts, process_set)
        return gathered if process_set.rank() == root else 0

    operation = operations.Gather(root, counts)
    return apply(operation, tree, name, process_set, result_rows=total, common_splits=counts)


def scatter(
    tree: Any,
    root_rank: int,
    *,
    splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns this rank's part of the rows of rank `root_rank`. Without `splits`, they are equal.

    The other ranks pass arrays of the root's shapes. If all pass `splits`, those need no rows.
    """
    root, counts = _root(root_rank, process_set), _counts(splits, process_set)
    rank = process_set.communicator().rank

    def part(rows: int) -> int:
        if counts is None:
            return _equal_share(rows, process_set)
        if rank == root:
            _check_rows(rows, sum(counts), counts)
        return counts[rank]

    operation = operations.Scatter(root, counts)
    return apply(operation, tree, name, process_set, result_rows=part, common_splits=counts)


def alltoall(
    tree: Any,
    *,
    splits: Splits = None,
    received_splits: Splits = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to each rank r, and returns the `received_splits[r]` rows from each.

    Without those two arguments, all parts are equal.
    """
    sent = _counts(splits, process_set)
    received = _counts(received_splits, process_set, "received_splits")
    if (sent is None) != (received is None):
        raise UsageError(
            "alltoall needs both splits and received_splits, or neither; "
            "hvd.alltoall(numpy.array(splits)) returns the second"
        )

    def total(rows: int) -> int:
        if sent is None or received is None:
            _equal_share(rows, process_set)
            return rows
        _check_rows(rows, sum(sent), sent)
        return sum(received)

    return apply(operations.Alltoall(sent, received), tree, name, process_set, result_rows=total)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until all ranks of the process set have got here.

    In a compiled function, it holds back only the later collectives.
    """
    apply(operations.Barrier(), None, None, process_set)
