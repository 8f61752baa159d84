"""What each collective does to NumPy arrays, and which collectives make up its transpose.

Take the arrays of all ranks as one vector. Most collectives are then linear maps of that vector.
Such a collective is its own derivative, and `grad` applies its transpose.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from .._communicator import Communicator
from .._core import Compression, ReduceOp
from .._errors import MismatchError

HostArray = NDArray[Any]
Arrays = list[jax.Array]

Rows = tuple[int | None, ...]
"""The number of rows of each result. None stands for a result that has the shape of its input."""

Counts = tuple[int, ...]
"""A number of rows for each rank."""


class Backward(Protocol):
    """What an operation's transpose is built from."""

    @property
    def comm(self) -> Communicator: ...

    @property
    def input_rows(self) -> tuple[int, ...]:
        """The number of rows of each input of the operation. The inputs must not be scalars."""

    def apply(self, operation: Operation, arrays: Arrays, rows: Rows | None = None) -> Arrays:
        """Returns the results of another operation among the same ranks."""


class Operation:
    """A collective with its options. JAX needs it to be immutable and hashable."""

    op: ReduceOp | None = None
    """The reduction, or None for an operation that only moves data."""

    def run(
        self, comm: Communicator, name: str, arrays: list[HostArray], checks: list[HostArray]
    ) -> list[HostArray]:
        """Returns new arrays. `checks` are empty arrays whose shapes the ranks must compare."""
        for each in checks:
            comm.allreduce(each, name=name)
        return [self.run_one(comm, name, each) for each in arrays]

    def run_one(self, comm: Communicator, name: str, array: HostArray) -> HostArray:
        """Does the work of `run` for an operation that has no grouped form."""
        raise NotImplementedError

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        """Returns the cotangents of the inputs, given those of the results."""
        raise NotImplementedError


def _factor(op: ReduceOp, comm: Communicator) -> float:
    return 1 / comm.size if op == ReduceOp.AVERAGE else 1


@dataclass(frozen=True)
class Barrier(Operation):
    def run(
        self, comm: Communicator, name: str, arrays: list[HostArray], checks: list[HostArray]
    ) -> list[HostArray]:
        comm.barrier(name=name)
        return []


@dataclass(frozen=True)
class Allreduce(Operation):
    op: ReduceOp = ReduceOp.SUM
    prescale: float = 1.0
    postscale: float = 1.0
    compression: Compression = Compression.NONE

    def run(
        self, comm: Communicator, name: str, arrays: list[HostArray], checks: list[HostArray]
    ) -> list[HostArray]:
        results = [np.empty(each.shape, each.dtype) for each in arrays]
        comm.grouped_allreduce(
            arrays + checks,
            results + checks,
            name=name,
            op=self.op,
            prescale=self.prescale,
            postscale=self.postscale,
            compression=self.compression,
        )
        return results

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        return backward.apply(self, cotangents)


@dataclass(frozen=True)
class Reduce(Operation):
    root: int
    op: ReduceOp = ReduceOp.SUM

    def run_one(self, comm: Communicator, name: str, array: HostArray) -> HostArray:
        result = np.zeros(array.shape, array.dtype)
        return comm.reduce(array, result, root=self.root, name=name, op=self.op)

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        factor = _factor(self.op, backward.comm)
        return backward.apply(Broadcast(self.root), [each * factor for each in cotangents])


@dataclass(frozen=True)
class Broadcast(Operation):
    root: int

    def run_one(self, comm: Communicator, name: str, array: HostArray) -> HostArray:
        result = array.copy() if comm.rank == self.root else np.empty(array.shape, array.dtype)
        return comm.broadcast(result, root=self.root, name=name)

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        return backward.apply(Reduce(self.root), cotangents)


@dataclass(frozen=True)
class Reducescatter(Operation):
    op: ReduceOp = ReduceOp.SUM

    def run(
        self, comm: Communicator, name: str, arrays: list[HostArray], checks: list[HostArray]
    ) -> list[HostArray]:
        return comm.grouped_reducescatter(arrays + checks, name=name, op=self.op)[: len(arrays)]

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        factor = _factor(self.op, backward.comm)
        scaled = [each * factor for each in cotangents]
        return backward.apply(Allgather(), scaled, backward.input_rows)


@dataclass(frozen=True)
class Allgather(Operation):
    splits: Counts | None = None
    """The rows of each rank. None stands for the shares that a reducescatter gives."""

    def run(
        self, comm: Communicator, name: str, arrays: list[HostArray], checks: list[HostArray]
    ) -> list[HostArray]:
        return comm.grouped_allgather(arrays + checks, name=name)[: len(arrays)]

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        if self.splits is None:
            return backward.apply(Reducescatter(), cotangents, backward.input_rows)
        rank = backward.comm.rank
        first = sum(self.splits[:rank])
        sums = backward.apply(Allreduce(), cotangents)
        return [each[first : first + self.splits[rank]] for each in sums]


@dataclass(frozen=True)
class Gather(Operation):
    root: int
    splits: Counts | None

    def run_one(self, comm: Communicator, name: str, array: HostArray) -> HostArray:
        return comm.gather(array, root=self.root, name=name)

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        return backward.apply(Scatter(self.root, self.splits), cotangents, backward.input_rows)


@dataclass(frozen=True)
class Scatter(Operation):
    root: int
    splits: Counts | None

    def run_one(self, comm: Communicator, name: str, array: HostArray) -> HostArray:
        return comm.scatter(array, splits=self.splits, root=self.root, name=name)

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        gather, rows = Gather(self.root, self.splits), backward.input_rows
        if backward.comm.rank == self.root:
            return backward.apply(gather, cotangents, rows)
        empty = backward.apply(gather, cotangents, (0,) * len(rows))
        return [
            jnp.zeros((count, *each.shape[1:]), each.dtype)
            for count, each in zip(rows, empty, strict=True)
        ]


@dataclass(frozen=True)
class Alltoall(Operation):
    splits: Counts | None
    received_splits: Counts | None

    def run_one(self, comm: Communicator, name: str, array: HostArray) -> HostArray:
        result, received = comm.alltoall(array, self.splits, name=name)
        expected = list(self.received_splits or [len(array) // comm.size] * comm.size)
        if received != expected:
            raise MismatchError(
                f"in the alltoall {name!r}, rank {comm.rank} expects {expected} rows from the "
                f"ranks, and gets {received}; pass splits and received_splits that agree"
            )
        return result

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        returning = Alltoall(self.received_splits, self.splits)
        return backward.apply(returning, cotangents, backward.input_rows)


@dataclass(frozen=True)
class Scan(Operation):
    is_exclusive: bool
    op: ReduceOp = ReduceOp.SUM

    def run_one(self, comm: Communicator, name: str, array: HostArray) -> HostArray:
        scan = comm.exclusive_scan if self.is_exclusive else comm.scan
        return scan(array, np.empty(array.shape, array.dtype), name=name, op=self.op)

    def transpose(self, backward: Backward, cotangents: Arrays) -> Arrays:
        """The transpose is the same scan over the ranks in reverse order."""
        rank, size = backward.comm.rank, backward.comm.size
        opposite = tuple(int(each == size - 1 - rank) for each in range(size))
        reverse = Alltoall(opposite, opposite)
        reversed_rows = backward.apply(reverse, [each[None] for each in cotangents])
        sums = backward.apply(self, reversed_rows)
        return [each[0] for each in backward.apply(reverse, sums)]
