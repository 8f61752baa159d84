"""The Work objects that stand for a process group's calls in progress."""

import logging
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._communicator import Communicator
from .._errors import CollectiveTimeoutError, Error, WaitTimeoutError
from .._request import Request

_future_lock = threading.Lock()
"""It guards the two futures of every Work. It is held only briefly."""

_CHAINING_HOOKS = frozenset(
    f"torch.distributed.algorithms.ddp_comm_hooks.{name}"
    for name in ("powerSGD_hook", "quantization_hooks")
)
"""These hooks of DDP start collectives from callbacks, while the backward pass starts others. They
rely on NCCL's futures, which are complete at once, so that all calls come from one thread in one
order. They therefore get complete futures here too."""


def _log_failure(error: Error) -> None:
    logging.getLogger("hvcore").error("hvcore: an asynchronous call failed: %s", error)


class Work(dist.Work):
    """One call, whose `outputs` are complete once the request has been waited for."""

    _promise: Future[None] | None = None  # Setting this completes the future.
    _future: Future[list[Tensor]] | None = None
    _backlog: "Backlog | None" = None

    def __init__(self, request: Request[Any], outputs: list[Tensor]) -> None:
        super().__init__()
        self._request = request
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._request.wait(timeout=timeout or None)  # PyTorch passes zero for no limit.
        except WaitTimeoutError:
            raise
        except Exception:
            self._settle()
            raise
        self._settle()
        return True

    def is_completed(self) -> bool:
        with suppress(Exception):  # A call that has failed is complete. wait() raises its error.
            if not self._request.test():
                return False
            self.wait()
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        request, outputs = self._request, self._outputs

        def outcome(_: object) -> list[Tensor]:
            try:
                request.wait()
            except Error as error:
                _log_failure(error)  # It may be that nobody ever reads the future.
                raise
            return outputs

        with _future_lock:
            if self._future is not None:
                return self._future
            # Future.set_exception() would store the error as a value, which C++ does not raise.
            self._promise = torch.futures.Future()
            future = self._future = self._promise.then(outcome)
        caller = sys._getframe().f_back
        if caller is not None and caller.f_globals.get("__name__") in _CHAINING_HOOKS:
            with suppress(Error):  # The future has the error.
                self.wait()
        elif self.is_completed():
            self._settle()
        else:
            request.add_done_callback(lambda _: self._settle())
        return future

    def _settle(self) -> None:
        """Completes the future of a call that has finished, and runs the future's callbacks."""
        if self._backlog is not None:
            self._backlog.discard(self)
        if self._future is not None:
            with _future_lock:
                promise, self._promise = self._promise, None
            if promise is not None:
                promise.set_result(None)
            elif not self._future.done():  # Another thread is about to complete it.
                with suppress(RuntimeError):
                    self._future.wait()


class MessageWork(Work):
    """A send or a receive. As with Gloo, the group's time limit counts only while it is waited for.

    A receive may therefore be posted long before its message is due.
    """

    def __init__(
        self,
        request: Request[Any],
        tensors: list[Tensor],
        comm: Communicator,
        what: str,
        limit: float,
    ) -> None:
        super().__init__(request, tensors)
        self._comm = comm
        self._what = what
        self._limit = limit

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return super().wait(timeout or timedelta(seconds=self._limit))
        except WaitTimeoutError:
            if timeout:
                raise
        report = (
            f"timeout: rank {self._comm.rank} has waited to {self._what}. "
            f"The time limit of the call is {self._limit:g} s."
        )
        self._comm.shutdown(report)
        raise CollectiveTimeoutError(report)

    def source_rank(self) -> int:
        self.wait()
        return int(self._request.wait())


class Backlog:
    """The collectives of a group for which nobody has waited yet."""

    _USUAL_LENGTH = 64

    def __init__(self) -> None:
        self._works: dict[Work, None] = {}  # The oldest comes first.
        self._sweep_at = self._USUAL_LENGTH

    def add(self, work: Work) -> None:
        work._backlog = self
        self._works[work] = None
        if len(self._works) >= self._sweep_at:
            self.collect([each for each in self.snapshot() if each.is_completed()])
            self._sweep_at = max(self._USUAL_LENGTH, 2 * len(self._works))

    def discard(self, work: Work) -> None:
        self._works.pop(work, None)

    def snapshot(self) -> list[Work]:
        return list(self._works)

    @staticmethod
    def collect(works: list[Work], limit: timedelta | None = None) -> None:
        """Waits for `works`, and logs their errors, since their owners may never ask.

        It gives up at the first that takes longer than `limit`.
        """
        for each in works:
            try:
                each.wait(limit)
            except Error as error:
                _log_failure(error)
                if isinstance(error, WaitTimeoutError):
                    return
