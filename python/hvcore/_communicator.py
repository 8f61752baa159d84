from __future__ import annotations

import atexit
import importlib
import importlib.util
import operator
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._core import Backend, Compression, Config, ReduceOp, Statistics
from ._errors import UsageError
from ._request import CallsInFlight, Request
from ._tensors import Tensor, like

T = TypeVar("T", bound=Tensor)
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def built_backends() -> list[Backend]:
    return sorted(_core.backends, key=lambda backend: backend.value)


def has_nccl() -> bool:
    """Whether this build can take CUDA tensors."""
    return importlib.util.find_spec("hvcore._nccl") is not None


@contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """A set-up call cannot be left halfway, so Ctrl-C ends the process instead of raising."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _blocking(
    start: Callable[Concatenate[Communicator, Arguments], Request[Result]],
) -> Callable[Concatenate[Communicator, Arguments], Result]:
    def run(self: Communicator, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return start(self, *args, **kwargs).wait()

    run.__doc__ = start.__doc__
    return run


def _as_it_is(result: Any) -> Any:
    return result


class Communicator:
    """One rank's end of the group that the launcher describes. Any thread may call it.

    Ranks match calls by name, in any order; unnamed calls match by their order. Each collective
    blocks, and has an `_async` form that returns a `Request`. `stream` is the address of the CUDA
    stream that produces a tensor.
    """

    def __init__(
        self,
        config: Config | None = None,
        *,
        backend: Backend | None = None,
        cuda: bool = False,
        device: int | None = None,
    ) -> None:
        """Connects to the other ranks. With `cuda` it takes tensors on `device` too, by NCCL."""
        if cuda and not has_nccl():
            raise UsageError("hvcore was built without NCCL; reinstall with HVCORE_WITH_NCCL=ON")
        module = importlib.import_module("hvcore._nccl") if cuda else _core
        with _ended_by_ctrl_c():
            self._adopt(module.connect(config or Config(), backend, device))

    def _adopt(self, native: _core.Communicator) -> None:
        self._native = native
        self._in_flight = CallsInFlight()
        place = native.place()
        self.rank, self.size, self.local_rank, self.local_size = place[:4]
        self.cross_rank, self.cross_size = place[4:]
        self.parent_ranks = native.parent_ranks()
        self.backend = native.backend()
        _live.add(self)

    @staticmethod
    def _of(native: _core.Communicator) -> Communicator:
        made = Communicator.__new__(Communicator)
        made._adopt(native)
        return made

    def _request(
        self, name: str, call: _core.Call, convert: Callable[[Any], Result]
    ) -> Request[Result]:
        return Request(self, self._in_flight, name, call, convert)

    def _for(self, name: str) -> _core.Communicator:
        self._in_flight.free(name)
        return self._native

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.shutdown("" if error is None else repr(error))

    def __del__(self) -> None:
        if hasattr(self, "_native"):
            self.shutdown()

    def shutdown(self, reason: str = "") -> None:
        """Fails pending and later calls. A rank that needs this one hears the `reason`."""
        self._native.shutdown(reason)

    def stats(self) -> Statistics:
        return self._native.stats()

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
        stream: int = 0,
    ) -> Request[T]:
        """Reduces in place, or into `out`, and returns whichever that is."""
        outputs = None if out is None else [out]
        call = self._for(name).allreduce(
            [tensor], outputs, name, op, prescale, postscale, compression, stream
        )
        return self._request(name, call, lambda _: tensor if out is None else out)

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
        stream: int = 0,
    ) -> Request[list[T]]:
        """Tensors of any types under one name, matched by position."""
        inputs = list(tensors)
        outputs = None if out is None else list(out)
        call = self._for(name).allreduce(
            inputs, outputs, name, op, prescale, postscale, compression, stream
        )
        return self._request(name, call, lambda _: inputs if outputs is None else outputs)

    def reduce_async(
        self,
        tensor: T,
        *,
        root: int = 0,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int = 0,
    ) -> Request[T]:
        """Reduces into the root's tensor, and leaves the others alone."""
        call = self._for(name).reduce(tensor, name, op, prescale, postscale, root, stream)
        return self._request(name, call, lambda _: tensor)

    def reducescatter_async(
        self,
        tensor: T,
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int = 0,
    ) -> Request[T]:
        """Returns this rank's rows of the reduction; the lowest ranks get any odd ones."""
        call = self._for(name).reducescatter([tensor], name, op, prescale, postscale, stream)
        return self._request(name, call, lambda results: like(tensor, results[0]))

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        *,
        name: str = "",
        op: ReduceOp = ReduceOp.SUM,
        prescale: float = 1.0,
        postscale: float = 1.0,
        stream: int = 0,
    ) -> Request[list[T]]:
        inputs = list(tensors)
        call = self._for(name).reducescatter(inputs, name, op, prescale, postscale, stream)
        return self._request(name, call, lambda results: list(map(like, inputs, results)))

    def broadcast_async(
        self, tensor: T, *, root: int = 0, name: str = "", stream: int = 0
    ) -> Request[T]:
        """In place."""
        call = self._for(name).broadcast(tensor, name, root, stream)
        return self._request(name, call, lambda _: tensor)

    def allgather_async(self, tensor: T, *, name: str = "", stream: int = 0) -> Request[T]:
        """Returns all ranks' rows in rank order; their numbers may differ."""
        call = self._for(name).allgather([tensor], name, stream)
        return self._request(name, call, lambda results: like(tensor, results[0]))

    def grouped_allgather_async(
        self, tensors: Sequence[T], *, name: str = "", stream: int = 0
    ) -> Request[list[T]]:
        inputs = list(tensors)
        call = self._for(name).allgather(inputs, name, stream)
        return self._request(name, call, lambda results: list(map(like, inputs, results)))

    def alltoall_async(
        self, tensor: T, splits: Sequence[int] | None = None, *, name: str = "", stream: int = 0
    ) -> Request[tuple[T, list[int]]]:
        """Sends `splits[r]` rows to rank r, or equal parts. Returns the rows and their counts."""
        counts = [] if splits is None else [operator.index(each) for each in splits]
        if any(each < 0 for each in counts):
            raise UsageError(f"splits must not be negative: {counts}")
        call = self._for(name).alltoall(tensor, name, counts, stream)
        return self._request(name, call, lambda result: (like(tensor, result[0]), result[1]))

    def broadcast_bytes_async(
        self, data: bytes, *, root: int = 0, name: str = ""
    ) -> Request[bytes]:
        return self._request(name, self._for(name).broadcast_bytes(data, name, root), _as_it_is)

    def allgather_bytes_async(self, data: bytes, *, name: str = "") -> Request[list[bytes]]:
        return self._request(name, self._for(name).allgather_bytes(data, name), _as_it_is)

    def barrier_async(self, *, name: str = "") -> Request[None]:
        return self._request(name, self._for(name).barrier(name), _as_it_is)

    def join_async(self) -> Request[int]:
        """The others go on without this rank until all have joined. Returns the last to."""
        return self._request("", self._native.join(), _as_it_is)

    allreduce = _blocking(allreduce_async)
    grouped_allreduce = _blocking(grouped_allreduce_async)
    reduce = _blocking(reduce_async)
    reducescatter = _blocking(reducescatter_async)
    grouped_reducescatter = _blocking(grouped_reducescatter_async)
    broadcast = _blocking(broadcast_async)
    allgather = _blocking(allgather_async)
    grouped_allgather = _blocking(grouped_allgather_async)
    alltoall = _blocking(alltoall_async)
    broadcast_bytes = _blocking(broadcast_bytes_async)
    allgather_bytes = _blocking(allgather_bytes_async)
    barrier = _blocking(barrier_async)
    join = _blocking(join_async)

    def make_fusion_buffer(self, size: int) -> NDArray[np.uint8]:
        """Collective. Zeroed host memory; views that lie alike on all ranks are never copied."""
        with _ended_by_ctrl_c():
            return np.asarray(self._native.make_fusion_buffer(size))

    def split(self, color: int, key: int = 0) -> Communicator | None:
        """Collective. A communicator of the ranks with this `color`; None for a negative one."""
        with _ended_by_ctrl_c():
            native = self._native.split(color, key)
        return None if native is None else self._of(native)

    def subgroup(self, ranks: Sequence[int]) -> Communicator | None:
        """Collective. A communicator of `ranks`, and None on the others."""
        with _ended_by_ctrl_c():
            native = self._native.subgroup(list(ranks))
        return None if native is None else self._of(native)

    def can_shrink(self) -> bool:
        return self._native.can_shrink()

    def shrink(self, *, needs_majority: bool = True) -> Communicator:
        """Ends this communicator, and returns one of the ranks that are left and call this too."""
        with _ended_by_ctrl_c():
            return self._of(self._native.shrink(needs_majority))

    def start_timeline(self, path: str | os.PathLike[str]) -> None:
        """Collective. Starts a Chrome trace of every rank."""
        with _ended_by_ctrl_c():
            self._native.start_timeline(os.fspath(path))

    def stop_timeline(self) -> None:
        with _ended_by_ctrl_c():
            self._native.stop_timeline()


_live: weakref.WeakSet[Communicator] = weakref.WeakSet()


@atexit.register
def _shut_all_down() -> None:
    """Before the interpreter frees tensors, and calls that would wait for other ranks."""
    uncaught = getattr(sys, "last_value", None)
    for each in list(_live):
        each.shutdown("" if uncaught is None else repr(uncaught))
