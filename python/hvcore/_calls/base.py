"""What all calls have in common: their requests, their streams and their blocking forms."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from .. import _core
from .._gpu import Gpu, gpu_of
from .._request import CallsInFlight, CopyingRequest, Request
from .._tensors import Tensor, like

T = TypeVar("T", bound=Tensor)
Owner = TypeVar("Owner", bound="Calls")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


def blocking(
    start: Callable[Concatenate[Owner, Arguments], Request[Result]],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Makes the blocking form of a call from its asynchronous form."""

    def run(self: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return start(self._blocking, *args, **kwargs).wait()

    run.__doc__ = start.__doc__
    return run


def identity(result: Any) -> Any:
    return result


def first(results: list[Any]) -> Any:
    return results[0]


class Calls:
    """Starts calls on a native communicator."""

    _blocking: Any
    """A second object with the same calls, whose submitter takes the fast path where it can."""

    def _bind(
        self, native: _core.Communicator, submitter: _core.Submitter, in_flight: CallsInFlight
    ) -> None:
        self.rank, self.size = native.place()[:2]
        self._takes_cuda = native.takes_cuda()
        self._submitter = submitter
        self._in_flight = in_flight

    def _submitter_for(self, name: str) -> _core.Submitter:
        """Returns the submitter, ready to start a call named `name`."""
        if name:
            self._in_flight.release_name(name)
        return self._submitter

    def _gpu_of(self, tensors: Sequence[object]) -> Gpu | None:
        return gpu_of(tensors) if self._takes_cuda else None

    def _request(
        self,
        name: str | None,
        call: _core.Call,
        convert: Callable[[Any], Result],
        producer: int = 0,
    ) -> Request[Result]:
        return Request(self, self._in_flight, name, call, convert, producer)

    def _request_for_new(
        self,
        name: str,
        call: _core.Call,
        inputs: Sequence[Tensor],
        producer: int,
        arrange: Callable[[list[Any]], Result],
    ) -> Request[Result]:
        """Makes the request of a call whose result starts with a new tensor for each input.

        `arrange` gets that result as a list, with the tensors in the frameworks of the inputs.
        """
        gpu = self._gpu_of(inputs)

        def convert(results: Sequence[Any]) -> Result:
            made = (
                map(like, inputs, results) if gpu is None else map(gpu.copy, results[: len(inputs)])
            )
            return arrange([*made, *results[len(inputs) :]])

        if gpu is None:
            return self._request(name, call, convert, producer)
        return CopyingRequest(gpu, self, self._in_flight, name, call, convert, producer)

    def _producer(self, tensors: Sequence[object], stream: int | None) -> int:
        if stream is not None or not self._takes_cuda:
            return stream or 0
        gpu = self._gpu_of(tensors)
        return 0 if gpu is None else gpu.current_stream()
