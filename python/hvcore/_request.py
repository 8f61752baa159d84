from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from . import _core
from ._errors import Error

Result = TypeVar("Result", covariant=True)


class CallsInFlight:
    """Holds a communicator's calls until they finish, since destroying one sooner would block."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, _core.Call] = {}
        self._sweep_at = 64

    def free(self, name: str) -> None:
        """Frees the name of a call that has finished, even if nobody has waited for it."""
        call = self._by_key.get(name)
        if call is not None:
            self._settle(call)

    def add(self, name: str, call: _core.Call) -> Hashable:
        key = name or call
        self._by_key[key] = call
        if len(self._by_key) >= self._sweep_at:
            self._sweep()
        return key

    def remove(self, key: Hashable, call: _core.Call) -> None:
        if self._by_key.get(key) is call:
            self._by_key.pop(key, None)

    def _sweep(self) -> None:
        for key, call in list(self._by_key.items()):
            if call.is_finished():
                self._settle(call)
                self.remove(key, call)
        self._sweep_at = max(64, 2 * len(self._by_key))

    @staticmethod
    def _settle(call: _core.Call) -> None:
        with suppress(Error):  # Its own request raises that.
            call.test()


class Request(Generic[Result]):
    """A collective in progress. It keeps its tensors alive; leave them alone until it finishes."""

    __slots__ = ("_call", "_convert", "_in_flight", "_key", "_owner", "_result")

    def __init__(
        self,
        owner: object,
        in_flight: CallsInFlight,
        name: str,
        call: _core.Call,
        convert: Callable[[Any], Result],
    ) -> None:
        self._owner = owner  # Its end would fail the call.
        self._in_flight = in_flight
        self._key = in_flight.add(name, call)
        self._call = call
        self._convert: Callable[[Any], Result] | None = convert

    def wait(self) -> Result:
        """Returns the result, or raises the error. After Ctrl-C the call is still pending."""
        native = self._call.wait()
        convert = self._convert
        if convert is not None:
            self._in_flight.remove(self._key, self._call)
            self._result = convert(native)
            self._convert = None
        return self._result

    def test(self) -> bool:
        """Whether it has finished; raises its error if it has failed."""
        return self._call.test()
