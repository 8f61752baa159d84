"""The collectives that move data without reducing it."""

import operator
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

from .. import _core
from .._request import Request
from .base import Calls, T, blocking, first, identity

Splits = Iterable[SupportsIndex]
"""A number of rows for each rank, such as a list, or a tensor of any integer type."""


def _counts(splits: Splits | None) -> list[int]:
    if splits is None:
        return []
    if hasattr(splits, "tolist"):  # This copies a GPU tensor to the host in one piece.
        splits = splits.tolist()
    return [operator.index(each) for each in splits]


class MovementCalls(Calls):
    """A row is an element of a tensor's first dimension."""

    def broadcast_async(
        self, tensor: T, *, root: int = 0, name: str = "", stream: int | None = None
    ) -> Request[T]:
        """Overwrites `tensor` with that of rank `root`."""
        stream = self._producer([tensor], stream)
        call = self._submitter_for(name).broadcast(tensor, name, root, stream)
        return self._request(name, call, lambda _: tensor, stream)

    def allgather_async(
        self, tensor: T, out: T | None = None, *, name: str = "", stream: int | None = None
    ) -> Request[T]:
        """Concatenates the rows of all ranks, in rank order, into `out` or a new tensor.

        The ranks may have different numbers of rows. `tensor` may be this rank's rows of `out`.
        """
        stream = self._producer([tensor], stream)
        outputs = None if out is None else [out]
        call = self._submitter_for(name).allgather([tensor], outputs, name, stream)
        return self._request_for_rows(name, call, tensor, out, stream)

    def grouped_allgather_async(
        self,
        tensors: Sequence[T],
        out: Sequence[T] | None = None,
        *,
        name: str = "",
        stream: int | None = None,
    ) -> Request[list[T]]:
        """Does an allgather of each tensor, all in one call."""
        inputs = list(tensors)
        outputs = None if out is None else list(out)
        stream = self._producer(inputs, stream)
        call = self._submitter_for(name).allgather(inputs, outputs, name, stream)
        if outputs is None:
            return self._request_for_new(name, call, inputs, stream, list)
        return self._request(name, call, lambda _: outputs, stream)

    def gather_async(
        self,
        tensor: T,
        out: T | None = None,
        *,
        root: int = 0,
        name: str = "",
        stream: int | None = None,
    ) -> Request[T]:
        """Concatenates the rows of all ranks on rank `root`, into `out` or a new tensor.

        The ranks may have different numbers of rows. On the other ranks, a new tensor has no rows,
        and `out` is not changed.
        """
        stream = self._producer([tensor], stream)
        call = self._submitter_for(name).gather(tensor, out, name, root, stream)
        return self._request_for_rows(name, call, tensor, out, stream)

    def scatter_async(
        self,
        tensor: T,
        *,
        splits: Splits | None = None,
        out: T | None = None,
        root: int = 0,
        name: str = "",
        stream: int | None = None,
    ) -> Request[T]:
        """Gives each rank r `splits[r]` rows of the root's tensor, or equal parts without `splits`.

        The result is `out` or a new tensor. Only the root's `splits` count. The other ranks'
        tensors may be empty, since they give only the element type, the device and the framework.
        """
        stream = self._producer([tensor], stream)
        call = self._submitter_for(name).scatter(tensor, out, name, root, _counts(splits), stream)
        return self._request_for_rows(name, call, tensor, out, stream)

    def alltoall_async(
        self,
        tensor: T,
        splits: Splits | None = None,
        *,
        out: T | None = None,
        name: str = "",
        stream: int | None = None,
    ) -> Request[tuple[T, list[int]]]:
        """Sends `splits[r]` rows to each rank r, or equal parts if `splits` is None.

        The result is `out` or a new tensor with the rows received, and the number of rows from each
        rank. `out` may have more rows than arrive, and the extra rows are not changed.
        """
        stream = self._producer([tensor], stream)
        call = self._submitter_for(name).alltoall(tensor, out, name, _counts(splits), [], stream)
        if out is not None:
            return self._request(name, call, lambda rows: (out, rows), stream)
        return self._request_for_new(name, call, [tensor], stream, lambda got: (got[0], got[1]))

    def broadcast_bytes_async(
        self, data: bytes, *, root: int = 0, name: str = ""
    ) -> Request[bytes]:
        """Gives every rank the `data` of rank `root`, which may have any length."""
        return self._request(
            name, self._submitter_for(name).broadcast_bytes(data, name, root), identity
        )

    def allgather_bytes_async(self, data: bytes, *, name: str = "") -> Request[list[bytes]]:
        """Gives every rank a list of all ranks' `data`, in rank order."""
        return self._request(name, self._submitter_for(name).allgather_bytes(data, name), identity)

    broadcast = blocking(broadcast_async)
    allgather = blocking(allgather_async)
    grouped_allgather = blocking(grouped_allgather_async)
    gather = blocking(gather_async)
    scatter = blocking(scatter_async)
    alltoall = blocking(alltoall_async)
    broadcast_bytes = blocking(broadcast_bytes_async)
    allgather_bytes = blocking(allgather_bytes_async)

    def _request_for_rows(
        self, name: str, call: _core.Call, tensor: T, out: T | None, producer: int
    ) -> Request[T]:
        """Makes the request of a call whose result is `out`, or else a new tensor like `tensor`."""
        if out is not None:
            return self._request(name, call, lambda _: out, producer)
        return self._request_for_new(name, call, [tensor], producer, first)
