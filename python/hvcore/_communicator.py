"""The Communicator class, which wraps the native communicator of hvcore._core.

Its calls that take tensors are in hvcore._calls.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._callbacks import finish_callbacks
from ._calls import AllCalls
from ._core import Backend, Config, Statistics
from ._errors import CollectiveError, UsageError
from ._group import Allgather, describe_group
from ._request import CallsInFlight


def built_backends() -> list[Backend]:
    """Returns the backends of this build. Each loads its library only when it is used."""
    return sorted(_core.backends, key=lambda backend: backend.value)


def has_nccl() -> bool:
    """Returns whether this build can take CUDA tensors, which needs NCCL."""
    return importlib.util.find_spec("hvcore._nccl") is not None


@contextmanager
def ended_by_ctrl_c() -> Iterator[None]:
    """Makes Ctrl-C end the process, because a set-up call cannot be left halfway."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class Communicator(AllCalls):
    """This rank's connection to the other ranks of its job.

    Every rank must make each collective call. Named calls are matched by name, in any order, and
    unnamed calls by their order. Each collective blocks, and has an `_async` form that returns a
    `Request` for the same result. If the ranks' arguments do not match, all of them raise
    `MismatchError`. A message involves only the ranks that call `send` and `recv`, and has the same
    two forms. Any thread may call the communicator.

    `op` is the reduction. Each input is multiplied by `prescale` before it, and the result by
    `postscale`. `stream` is the address of the CUDA stream that produces a tensor. The default is
    the current stream for PyTorch and CuPy, and CUDA's legacy default stream for other frameworks.

    The attributes `rank` and `size` describe the whole group, `local_rank` and `local_size` the
    ranks on this host, and `cross_rank` and `cross_size` the ranks that have this local rank.
    `is_newcomer` is true in a process that a running job has yet to admit; see `Membership`.
    """

    _replacements = 0

    def __init__(
        self,
        config: Config | None = None,
        *,
        backend: Backend | None = None,
        cuda: bool = False,
        device: int | None = None,
        rank: int | None = None,
        size: int | None = None,
        job: str = "",
        address: str = "",
        allgather: Allgather | None = None,
    ) -> None:
        """Connects to the other ranks, all of which must call this.

        Without `backend`, the environment decides. With `cuda`, the communicator also takes tensors
        on the GPU `device`. It transfers them with NCCL, or with CUDA IPC if ranks share a GPU.

        With `rank` and `size`, the launcher's variables are ignored, and the ranks need a way to
        meet. That is a `job` name on one host, a `job` and rank 0's `address` ("host:port"), or an
        `allgather` function. Such a function takes this rank's bytes and returns those of all
        ranks. It is called a few times, and only before this constructor returns.
        """
        if cuda and not has_nccl():
            raise UsageError("hvcore was built without NCCL; reinstall with HVCORE_WITH_NCCL=ON")
        with ended_by_ctrl_c():
            settings = config or Config()
            group = describe_group(rank, size, job, address, allgather)
            self._adopt(_core.connect(settings, backend, group, cuda, device, False))

    def _adopt(self, native: _core.Communicator) -> None:
        self._native = native
        self._bind(native, native.submitter(), CallsInFlight())
        self._blocking = AllCalls()
        self._blocking._bind(native, self._submitter.with_options(True, 0, ""), self._in_flight)
        self.local_rank, self.local_size, self.cross_rank, self.cross_size = native.place()[2:]
        self.parent_ranks = native.parent_ranks()
        self.is_newcomer = native.is_newcomer()
        self.backend = native.backend()
        _live.add(self)

    @staticmethod
    def _from_native(native: _core.Communicator) -> Communicator:
        made = Communicator.__new__(Communicator)
        made._adopt(native)
        return made

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                raise_unseen_failure(self)
        finally:
            self.shutdown("" if error is None else repr(error))

    def __del__(self) -> None:
        if hasattr(self, "_native"):
            self.shutdown()

    def shutdown(self, reason: str = "") -> None:
        """Ends the communicator, so that pending and later calls fail.

        A rank that still needs this one raises a `PeerError` that includes `reason`.
        """
        self._in_flight.needs_synchronize = False
        self._native.shutdown(reason)

    def synchronize(self) -> None:
        """Waits for the collectives that are still on the GPU, and raises if any has failed."""
        self._in_flight.needs_synchronize = False
        with ended_by_ctrl_c():
            self._native.synchronize()
        self._in_flight.drop_finished_on_gpu()

    def stats(self) -> Statistics:
        """Returns a snapshot of this rank's counters."""
        return self._native.stats()

    def make_fusion_buffer(self, size: int) -> NDArray[np.uint8]:
        """Returns `size` bytes of zeroed host memory. Every rank must call this.

        A view of the memory is reduced without a copy if it has the same offset on all ranks.
        """
        with ended_by_ctrl_c():
            return np.asarray(self._native.make_fusion_buffer(size))

    def split(self, color: int, key: int = 0) -> Communicator | None:
        """Returns a communicator of the ranks that give the same `color`, ordered by `key`.

        Every rank must call this. A rank whose `color` is negative gets None.
        """
        with ended_by_ctrl_c():
            native = self._native.split(color, key)
        return None if native is None else self._from_native(native)

    def subgroup(self, ranks: Sequence[int]) -> Communicator | None:
        """Returns a communicator of `ranks`, or None on other ranks. Every rank must call this."""
        with ended_by_ctrl_c():
            native = self._native.subgroup(list(ranks))
        return None if native is None else self._from_native(native)

    def can_shrink(self) -> bool:
        """Returns whether the backend supports `shrink`."""
        return self._native.can_shrink()

    def shrink(self, *, needs_majority: bool = True) -> Communicator:
        """Ends this communicator, and returns one of the surviving ranks that also call this.

        With `needs_majority`, the survivors go on only if they have a quorum, so that a broken
        network cannot split the job in two. The result's `parent_ranks` lists their old ranks.
        """
        self._in_flight.needs_synchronize = False
        with ended_by_ctrl_c():
            return self._from_native(self._native.shrink(needs_majority))

    def start_timeline(self, path: str | os.PathLike[str]) -> None:
        """Starts writing a Chrome trace of all ranks to `path`. Every rank must call this."""
        with ended_by_ctrl_c():
            self._native.start_timeline(os.fspath(path))

    def stop_timeline(self) -> None:
        """Completes and closes the trace. Every rank must call this."""
        with ended_by_ctrl_c():
            self._native.stop_timeline()


def connect_group(config: Config, group: _core.Group) -> Communicator:
    """Returns a communicator for the host memory of a group that is described already."""
    return Communicator._from_native(_core.connect(config, None, group, False, None, False))


def connect_and_attach_later(config: Config) -> Communicator:
    """Returns a communicator that leaves the GPUs alone until its first call with CUDA tensors."""
    with ended_by_ctrl_c():
        native = _core.connect(config, None, None, True, None, True)
    return Communicator._from_native(native)


def attach_gpu(comm: Communicator, gpu: int) -> None:
    """Chooses the GPU of such a communicator, unless a call has done that already."""
    comm._native.attach(gpu)


def uses_gpus(comm: Communicator) -> bool:
    """Returns whether this rank has made a call on a GPU, or has taken part in one."""
    # A call that leaves the first set has connected the GPUs, so this order misses none.
    return comm._in_flight.has_call_on_gpu() or comm._native.has_connected_gpus()


def raise_unseen_failure(comm: Communicator) -> None:
    """Raises the failure of a call for which only a stream has waited, if there is one."""
    if comm._in_flight.needs_synchronize:
        comm.synchronize()


_live: weakref.WeakSet[Communicator] = weakref.WeakSet()


@atexit.register
def shut_all_down() -> None:
    """Shuts every communicator down at exit.

    That must happen before the interpreter frees tensors that are in use, or destroys pending
    calls, which would wait for other ranks. If work on the GPU has failed unseen, the program may
    have used its rubbish, and so it exits with status 1.
    """
    uncaught = getattr(sys, "last_value", None)
    unseen = None
    for each in list(_live):
        try:
            if uncaught is None and unseen is None:
                raise_unseen_failure(each)
        except CollectiveError as error:
            unseen = error
        except UsageError:  # This is a forked child.
            pass
        each.shutdown("" if uncaught is None else repr(uncaught))
    finish_callbacks()
    if unseen is not None:
        sys.stdout.flush()
        print(f"hvcore: a collective on the GPU failed: {unseen}", file=sys.stderr, flush=True)
        os._exit(1)
