"""The Work objects that stand for a process group's calls in progress."""

import logging
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import Error, WaitTimeoutError
from .._request import Request

_future_lock = threading.Lock()
"""It guards the two futures of every Work. It is held only briefly."""


class Work(dist.Work):
    """One call. The request's result is the sender for a receive, and otherwise of no interest."""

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

    def source_rank(self) -> int:
        return int(self._request.wait())

    def get_future(self) -> Future[list[Tensor]]:
        request, outputs = self._request, self._outputs

        def outcome(_: object) -> list[Tensor]:
            request.wait()
            return outputs

        with _future_lock:
            if self._future is not None:
                return self._future
            # Future.set_exception() would store the error as a value, which C++ does not raise.
            self._promise = torch.futures.Future()
            future = self._future = self._promise.then(outcome)
        if self.is_completed():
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
    def collect(works: list[Work]) -> None:
        """Waits for `works`, and logs their errors, since their owners may never ask."""
        for each in works:
            try:
                each.wait()
            except Error as error:
                logging.getLogger("hvcore").error("an asynchronous collective failed: %s", error)
