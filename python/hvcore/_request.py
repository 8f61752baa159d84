"""Requests, which stand for collectives in progress."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from . import _core
from ._errors import Error

Result = TypeVar("Result", covariant=True)


class CallsInFlight:
    """Keeps a communicator's calls alive until they finish, even if their requests are dropped.

    Destroying a call that has not finished would block.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, _core.Call] = {}
        self._sweep_at = 64

    def release_name(self, name: str) -> None:
        """Makes `name` usable again if its call has finished, even if nobody has waited for it."""
        call = self._by_key.get(name)
        if call is not None:
            self._collect(call)

    def add(self, name: str, call: _core.Call) -> Hashable:
        """Keeps `call`, and returns the key with which to remove it."""
        key = name or call
        self._by_key[key] = call
        if len(self._by_key) >= self._sweep_at:
            self._sweep()
        return key

    def remove(self, key: Hashable, call: _core.Call) -> None:
        if self._by_key.get(key) is call:
            self._by_key.pop(key, None)

    def _sweep(self) -> None:
        """Drops all finished calls. The next sweep comes when the number of calls has doubled."""
        for key, call in list(self._by_key.items()):
            if call.is_finished():
                self._collect(call)
                self.remove(key, call)
        self._sweep_at = max(64, 2 * len(self._by_key))

    @staticmethod
    def _collect(call: _core.Call) -> None:
        """Tests the call. If it has finished, that makes its name usable again."""
        with suppress(Error):  # The call's own Request raises the error.
            call.test()


class Request(Generic[Result]):
    """A collective in progress.

    It keeps its tensors alive. Do not change them, or read its outputs, until it has finished.
    """

    __slots__ = ("_call", "_convert", "_in_flight", "_key", "_owner", "_result")

    def __init__(
        self,
        owner: object,
        in_flight: CallsInFlight,
        name: str,
        call: _core.Call,
        convert: Callable[[Any], Result],
    ) -> None:
        self._owner = owner  # The call would fail if its communicator were destroyed.
        self._in_flight = in_flight
        self._key = in_flight.add(name, call)
        self._call = call
        self._convert: Callable[[Any], Result] | None = convert

    def wait(self) -> Result:
        """Waits for the call, and returns its result or raises its error.

        Ctrl-C raises KeyboardInterrupt and leaves the call pending.
        """
        native = self._call.wait()
        convert = self._convert
        if convert is not None:
            self._in_flight.remove(self._key, self._call)
            self._result = convert(native)
            self._convert = None
        return self._result

    def test(self) -> bool:
        """Returns whether the call has finished, or raises its error if it has failed."""
        return self._call.test()
