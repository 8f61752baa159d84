"""Training that goes on, from its last commit, when ranks are lost."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._errors import CollectiveTimeoutError, PeerError
from .objects import broadcast_object
from .world import shrink_world, size, world


class HostsUpdatedInterrupt(RuntimeError):
    """Horovod raises this when hosts are added. hvcore adds none, so only scripts do."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__()
        self.skip_sync = skip_sync


class State:
    """What is saved at a commit, and restored and shared after a loss."""

    def __init__(self) -> None:
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Does nothing: a job shrinks when a collective fails, and never grows."""

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Called after the number of ranks has changed."""


class ObjectState(State):
    """Keeps its keyword arguments as attributes, and saves deep copies of them."""

    def __init__(self, **values: Any) -> None:
        super().__init__()
        self._saved = copy.deepcopy(values)
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the state has no {name!r}; pass it to the constructor")

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved}

    def save(self) -> None:
        self._saved = copy.deepcopy(self._values())

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved))

    def sync(self) -> None:
        vars(self).update(broadcast_object(self._values(), name="elastic.values"))
        self.save()


AnyState = TypeVar("AnyState", bound=State)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _recover(state: State, cause: Exception) -> None:
    before = size()
    if not world().can_shrink():
        raise cause
    while True:
        try:
            shrink_world(str(cause))
            break
        except PeerError:  # One more was lost meanwhile.
            continue
    if size() == before:  # Ranks that are all there would only fail again.
        raise cause
    state.restore()


def run(
    func: Callable[Concatenate[AnyState, Arguments], Result],
) -> Callable[Concatenate[AnyState, Arguments], Result]:
    """Syncs the state and calls `func`; after a loss, does so again among the survivors."""

    @functools.wraps(func)
    def wrapper(state: AnyState, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        was_reset = skip_sync = False
        while True:
            try:
                if was_reset:
                    state.on_reset()
                if not skip_sync:
                    state.sync()
                result = func(state, *args, **kwargs)
                world().barrier(name="elastic.end")  # A rank whose last call failed needs the rest.
                return result
            except (PeerError, CollectiveTimeoutError) as cause:
                _recover(state, cause)
                skip_sync = False
            except HostsUpdatedInterrupt as interrupt:
                skip_sync = interrupt.skip_sync
            was_reset = True

    return wrapper
