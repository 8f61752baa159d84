"""Elastic training, which goes on from its last commit (checkpoint) when ranks are lost."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._errors import CollectiveTimeoutError, PeerError
from .objects import broadcast_object
from .world import confirm_gpu_work, shrink_world, size, world

before_commit: list[Callable[[], None]] = []
"""Functions that wait for a framework's collectives, and raise if one has failed."""


class HostsUpdatedInterrupt(RuntimeError):
    """Makes `run` call the training function again, without restoring the state.

    Horovod raises this when hosts are added. hvcore never adds hosts, so only a script raises it.
    """

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__()
        self.skip_sync = skip_sync


def _broadcast_values(values: Any) -> Any:
    return broadcast_object(values, name="elastic.values")


class State:
    """The base class of training state that is saved at a commit, and restored after a loss.

    A subclass implements `save`, `restore` and `sync`. `bcast_object` is a function that replaces
    `broadcast_object` in `ObjectState.sync`. `get_rank` is ignored.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] | None = None,
        get_rank: Callable[[], int] | None = None,
    ) -> None:
        self._bcast_object = bcast_object or _broadcast_values
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions to call after each change of the set of ranks."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Calls `reset` and then the callbacks. `run` calls this after each recovery."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves the state, so that training can return to this point.

        If the job has made calls on GPUs, every rank must call this.
        """
        for wait in before_commit:
            wait()
        confirm_gpu_work()
        self.save()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Does nothing, because a job only shrinks, and does so when a collective fails."""

    def save(self) -> None:
        """Keeps a copy of the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Overwrites the state with the saved copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0. Every rank must call this."""
        raise NotImplementedError

    def reset(self) -> None:
        """Lets a subclass adapt to a new number of ranks. It does nothing by default."""


class ObjectState(State):
    """State that consists of its keyword arguments, which become attributes.

    A commit saves deep copies of them.
    """

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **values: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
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
        vars(self).update(self._bcast_object(self._values()))
        confirm_gpu_work()
        self.save()


AnyState = TypeVar("AnyState", bound=State)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _recover(state: State, cause: Exception) -> None:
    """Shrinks the world and restores the state, or raises `cause` if the job cannot go on."""
    before = size()
    if not world().can_shrink():
        raise cause
    while True:
        try:
            shrink_world(str(cause))
            break
        except PeerError:  # Another rank was lost during the recovery.
            continue
    if size() == before:  # No rank was lost, so the failure would only recur.
        raise cause
    state.restore()


def run(
    func: Callable[Concatenate[AnyState, Arguments], Result],
) -> Callable[Concatenate[AnyState, Arguments], Result]:
    """Decorates a training function, whose first argument is a `State`, so that it survives losses.

    The result syncs the state and calls `func`. If a rank is lost, the survivors restore their last
    commit, sync again and call `func` again. Every rank must call the result.
    """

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
                confirm_gpu_work()
                # The last call may have failed on another rank, which needs this one to recover.
                world().barrier(name="elastic.end")
                return result
            except (PeerError, CollectiveTimeoutError) as cause:
                _recover(state, cause)
                skip_sync = False
            except HostsUpdatedInterrupt as interrupt:
                skip_sync = interrupt.skip_sync
            was_reset = True

    return wrapper
