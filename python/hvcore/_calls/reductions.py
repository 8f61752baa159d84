"""The collectives that reduce tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._core import Compression, ReduceOp
from .._request import Request
from .._tensors import Tensor
from .base import Calls, Result, T, blocking, first

Indices = TypeVar("Indices", bound=Tensor)


class ReductionCalls(Calls):
    """If an input has a floating-point type of 8 or 16 bits, its `out` may be of float32."""

    def allreduce_async(
        self,
        tensor: T,
        out: T | None = None,
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        compression: Compression = Compression.NONE,
        stream: int | None = None,
    ) -> Request[T]:
        """Reduces `tensor` over all ranks, in place or into `out`.

        The result is the tensor that was written.
        """
        outputs = None if out is None else [out]
        stream = self._producer([tensor], stream)
        call = self._submitter_for(name).allreduce(
            [tensor], outputs, name, op, prescale, postscale, compression, stream
        )
        return self._request(name, call, lambda _: tensor if out is None else out, stream)

    def grouped_allreduce_async(
        self,
        tensors: Sequence[T],
        out: Sequence[T] | None = None,
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        compression: Compression = Compression.NONE,
        stream: int | None = None,
    ) -> Request[list[T]]:
        """Reduces several tensors in one call, in place or into `out`.

        The tensors may have different types, and are matched between ranks by their position.
        """
        inputs = list(tensors)
        outputs = None if out is None else list(out)
        stream = self._producer(inputs, stream)
        call = self._submitter_for(name).allreduce(
            inputs, outputs, name, op, prescale, postscale, compression, stream
        )
        return self._request(name, call, lambda _: inputs if outputs is None else outputs, stream)

    def reduce_async(
        self,
        tensor: T,
        out: T | None = None,
        *,
        root: int = 0,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int | None = None,
    ) -> Request[T]:
        """Reduces `tensor` on rank `root`, in place or into `out`.

        The other ranks' tensors are not changed. Their `out` may be empty, but must have the
        element type of the root's.
        """
        stream = self._producer([tensor], stream)
        outputs = None if out is None else [out]
        call = self._submitter_for(name).reduce(
            [tensor], outputs, name, op, prescale, postscale, root, stream
        )
        return self._request(name, call, lambda _: tensor if out is None else out, stream)

    def reducescatter_async(
        self,
        tensor: T,
        out: T | None = None,
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int | None = None,
    ) -> Request[T]:
        """Reduces `tensor`, and gives this rank its share of the rows in `out` or a new tensor.

        If the rows do not divide evenly, each of the lowest ranks gets one more.
        """
        reduction = op, prescale, postscale
        outputs = None if out is None else [out]
        return self._start_reducescatter([tensor], outputs, name, reduction, stream, first)

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        out: Sequence[T] | None = None,
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int | None = None,
    ) -> Request[list[T]]:
        """Does a reducescatter of each tensor, all in one call."""
        reduction = op, prescale, postscale
        outputs = None if out is None else list(out)
        return self._start_reducescatter(list(tensors), outputs, name, reduction, stream, list)

    def sparse_allreduce_async(
        self,
        indices: Indices,
        rows: T,
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int | None = None,
    ) -> Request[tuple[Indices, T]]:
        """Sums or averages the rows of all ranks that have the same index.

        `indices` has one int32 or int64 for each row, in any order and with any repeats. The result
        is two new tensors: the distinct indices in ascending order, and a row for each.
        """
        inputs: list[Any] = [indices, rows]
        stream = self._producer(inputs, stream)
        call = self._submitter_for(name).sparse_allreduce(
            indices, rows, name, op, prescale, postscale, stream
        )
        return self._request_for_new(name, call, inputs, stream, lambda got: (got[0], got[1]))

    def scan_async(
        self,
        tensor: T,
        out: T | None = None,
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        stream: int | None = None,
    ) -> Request[T]:
        """Reduces the tensors of the ranks from 0 up to this one, in place or into `out`."""
        return self._start_scan(tensor, out, name, op, stream, is_exclusive=False)

    def exclusive_scan_async(
        self,
        tensor: T,
        out: T | None = None,
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        stream: int | None = None,
    ) -> Request[T]:
        """Reduces the tensors of the lower ranks, in place or into `out`.

        Rank 0 gets the identity of `op`, such as 0 for a sum.
        """
        return self._start_scan(tensor, out, name, op, stream, is_exclusive=True)

    allreduce = blocking(allreduce_async)
    grouped_allreduce = blocking(grouped_allreduce_async)
    reduce = blocking(reduce_async)
    reducescatter = blocking(reducescatter_async)
    grouped_reducescatter = blocking(grouped_reducescatter_async)
    sparse_allreduce = blocking(sparse_allreduce_async)
    scan = blocking(scan_async)
    exclusive_scan = blocking(exclusive_scan_async)

    def _start_scan(
        self,
        tensor: T,
        out: T | None,
        name: str,
        op: ReduceOp,
        stream: int | None,
        *,
        is_exclusive: bool,
    ) -> Request[T]:
        stream = self._producer([tensor], stream)
        outputs = None if out is None else [out]
        call = self._submitter_for(name).scan([tensor], outputs, name, op, is_exclusive, stream)
        return self._request(name, call, lambda _: tensor if out is None else out, stream)

    def _start_reducescatter(
        self,
        inputs: list[Any],
        outputs: list[Any] | None,
        name: str,
        reduction: tuple[ReduceOp, float, float],
        stream: int | None,
        arrange: Callable[[list[Any]], Result],
    ) -> Request[Result]:
        producer = self._producer(inputs, stream)
        if outputs is None:
            outputs = self._shards_on_gpu(inputs, producer)
        call = self._submitter_for(name).reducescatter(inputs, outputs, name, *reduction, producer)
        if outputs is None:
            return self._request_for_new(name, call, inputs, producer, arrange)
        return self._request(name, call, lambda _: arrange(outputs), producer)

    def _shards_on_gpu(self, inputs: list[Any], producer: int) -> list[Any] | None:
        """Has the framework allocate a reducescatter's results, if the inputs are on its GPU."""
        gpu = self._gpu_of(inputs)
        if gpu is None or not all(getattr(each, "ndim", 0) for each in inputs):
            return None

        def own_shape(rows: int, *rest: int) -> tuple[int, ...]:
            return len(range(self.rank, rows, self.size)), *rest

        with gpu.using(producer):
            return [gpu.empty(each, own_shape(*each.shape)) for each in inputs]
