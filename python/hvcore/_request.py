"""Requests, which stand for collectives and messages in progress."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Generic, TypeVar

from . import _core
from ._callbacks import call_when_finished
from ._errors import Error, UsageError, WaitTimeoutError
from ._gpu import Gpu

Result = TypeVar("Result", covariant=True)
Duration = float | timedelta


class CallsInFlight:
    """Keeps a communicator's calls alive until they finish, even if their requests are dropped.

    Destroying a call that has not finished would block.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, _core.Call] = {}
        self._messages: dict[Hashable, _core.Call] = {}  # The oldest comes first.
        self._sweep_at = 64
        self._on_gpu: deque[_core.Call] = deque()

        self.needs_synchronize = False
        """Whether a stream has waited for a call, so that nobody has seen whether it succeeded."""

    def release_name(self, name: str) -> None:
        """Makes `name` usable again if its call has finished, even if nobody has waited for it."""
        call = self._by_key.get(name)
        if call is not None and self._collect(call):
            self.remove(name, call)

    def add(self, name: str | None, call: _core.Call) -> Hashable:
        """Keeps `call`, and returns the key with which to remove it. A message has no `name`.

        A call that has finished already is not kept, and its key is None.
        """
        if name is None and self._messages:
            self._drop_oldest_messages()
        if self._on_gpu:
            self.drop_finished_on_gpu()
        if call.has_finished:
            return None
        key = name or call
        (self._messages if name is None else self._by_key)[key] = call
        if len(self._by_key) + len(self._messages) >= self._sweep_at:
            self._sweep()
        return key

    def keep_while_on_gpu(self, call: _core.Call) -> None:
        """Keeps a call that has been waited for, because the GPU may still use its tensors."""
        self._on_gpu.append(call)

    def drop_finished_on_gpu(self) -> None:
        with suppress(IndexError):  # The queue is empty, and another thread may have emptied it.
            while (oldest := self._on_gpu.popleft()).is_finished():
                pass
            self._on_gpu.appendleft(oldest)

    def has_call_on_gpu(self) -> bool:
        calls = [*self._by_key.values(), *self._messages.values()]
        return any(call.gpu() is not None for call in calls)

    def remove(self, key: Hashable, call: _core.Call) -> None:
        if self._by_key.get(key) is call:
            self._by_key.pop(key, None)
        self._messages.pop(key, None)

    def _drop_oldest_messages(self) -> None:
        """Lets go of the tensors of a stream of sends, as soon as they have finished."""
        with suppress(StopIteration, RuntimeError):  # Another thread may be changing the dict.
            while (oldest := next(iter(self._messages.values()))).is_finished():
                self._messages.pop(oldest, None)

    def _sweep(self) -> None:
        """Drops all finished calls. The next sweep comes when the number of calls has doubled."""
        for key, call in list(self._by_key.items()):
            if call.is_finished():
                self._collect(call)
                self.remove(key, call)
        for key, call in list(self._messages.items()):
            # A message is not tested, so that its error is logged if nobody waits for it.
            if call.is_finished():
                self.remove(key, call)
        self._sweep_at = max(64, 2 * (len(self._by_key) + len(self._messages)))

    @staticmethod
    def _collect(call: _core.Call) -> bool:
        """Returns whether the call has finished. If so, its name is now usable again."""
        try:
            return call.test()
        except Error:  # The call's own Request raises the error.
            return call.is_finished()


class Request(Generic[Result]):
    """A collective, a send or a receive in progress.

    It keeps its tensors alive. Do not change them, or read its outputs, until it has finished.
    """

    __slots__ = (
        "_call",
        "_convert",
        "_in_flight",
        "_key",
        "_lock",
        "_owner",
        "_producer",
        "_result",
    )

    def __init__(
        self,
        owner: object,
        in_flight: CallsInFlight,
        name: str | None,
        call: _core.Call,
        convert: Callable[[Any], Result],
        producer: int = 0,
    ) -> None:
        self._owner = owner  # The call would fail if its communicator were destroyed.
        self._in_flight = in_flight
        self._key = in_flight.add(name, call)
        self._call = call
        self._convert: Callable[[Any], Result] | None = convert
        self._producer = producer
        self._lock = threading.RLock()  # Several threads may wait, but only one may convert.

    def wait(self, stream: int | None = None, *, timeout: Duration | None = None) -> Result:
        """Waits for the call, and returns its result or raises its error.

        If the call has not finished after `timeout`, which is in seconds or a timedelta, this
        raises `WaitTimeoutError` and leaves the call pending. Ctrl-C does the same with
        KeyboardInterrupt. Neither interrupts a collective's transfer once that has begun.

        For CUDA tensors, `stream` may be the address of a stream that waits in place of this
        thread. The tensors are then ready only for later work on that stream, and only a later
        call or `Communicator.synchronize` raises a failure of the GPUs.
        """
        is_on_host = stream is None or self._call.gpu() is None
        if timeout is not None:
            self._wait_at_most(timeout, is_on_host)
        return self._finish(self._call.wait() if is_on_host else self._wait_on(stream or 0))

    def add_done_callback(self, callback: Callable[[Request[Result]], object]) -> None:
        """Has `callback(request)` called when the call has finished, even if nobody waits for it.

        In the callback, `wait` returns the result or raises the error at once. Callbacks run on
        hvcore's own threads, several at a time and in no fixed order. A callback may make calls and
        wait for them. An exception that it raises is logged.
        """

        def run() -> None:
            self._call.wait_for(math.inf)  # The GPU may still be working on the call.
            callback(self)

        call_when_finished(self._call, run)

    def test(self) -> bool:
        """Returns whether the call has finished, or raises its error if it has failed."""
        return self._call.test()

    def _wait_at_most(self, timeout: Duration, is_on_host: bool) -> None:
        limit = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
        if not limit >= 0:
            raise UsageError(f"the timeout is {timeout}; expected zero or more seconds, or None")
        wait = self._call.wait_for if is_on_host else self._call.wait_until_queued
        if not wait(limit):
            raise WaitTimeoutError(f"the call has not finished after {limit:g} s; it is pending")

    def _wait_on(self, stream: int) -> Any:
        native = self._call.wait_on_stream(stream)
        self._in_flight.needs_synchronize = True
        if stream != self._producer:  # An allocator could give the tensors to the producer again.
            self._in_flight.keep_while_on_gpu(self._call)
        return native

    def _finish(self, native: Any) -> Result:
        with self._lock:
            if self._convert is not None:
                if self._key is not None:
                    self._in_flight.remove(self._key, self._call)
                self._result = self._convert(native)
                self._convert = None
            return self._result


class CopyingRequest(Request[Result]):
    """A request whose result is copied to memory of the framework's own when it is waited for.

    The size of that result is not known when the call is made. A framework cannot look after
    memory of hvcore's: PyTorch's `record_stream`, for one, ignores it.
    """

    __slots__ = ("_copied", "_gpu")

    def __init__(self, gpu: Gpu, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._gpu = gpu
        self._copied: Any = None  # This event follows the copy, once that has been queued.

    def wait(self, stream: int | None = None, *, timeout: Duration | None = None) -> Result:
        if timeout is not None:
            self._wait_at_most(timeout, is_on_host=stream is None)
        consumer = self._gpu.current_stream() if stream is None else stream
        with self._lock, self._gpu.using(consumer):
            if self._copied is None:
                self._call.wait_on_stream(consumer)  # hvcore's memory is freed on this stream.
                super().wait(stream)
                self._copied = self._gpu.record()
                self._call.forget_result()
            else:
                super().wait(stream)
            if stream is None:
                self._copied.synchronize()
            else:
                self._gpu.wait_event(self._copied)
            return self._result

    def test(self) -> bool:
        return super().test() and (self._copied is None or self._gpu.has_happened(self._copied))


def gpu_of_request(request: Request[Any]) -> int | None:
    """Returns the number of the GPU that holds the tensors of a request, or None."""
    return request._call.gpu()
