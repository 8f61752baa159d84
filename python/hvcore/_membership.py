"""The Membership class, through which ranks come to a running job and leave it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._communicator import Communicator, ended_by_ctrl_c


class Membership:
    """Admits newcomers to a job and lets ranks leave it, as docs/python-elastic.md describes.

    `enter` and `resize` change the communicator that they are given, so that it has the new ranks.
    No other thread may use the communicator meanwhile, and its subgroups must be made again.

    The attribute `can_resize` says whether HVCORE_GROWTH is on. If it is not, `settle` and `check`
    return false without communicating. `min_size` includes HVCORE_MIN_SIZE, and `max_resets` is the
    limit that HVCORE_MAX_RESETS puts on the caller's recoveries.
    """

    def __init__(
        self, model: str = "", *, min_size: int = 1, should_leave: Callable[[], bool] | None = None
    ) -> None:
        """Reads the environment, and does not communicate.

        `model` has lines of text that describe the state. A newcomer whose text differs is refused.
        `should_leave` is asked at each `check` whether this rank wants to leave.
        """
        self._native = _core.Membership(model, min_size, should_leave)
        self.can_resize = self._native.can_resize()
        self.min_size = self._native.min_size()
        self.max_resets = self._native.max_resets()

    def enter(self, comm: Communicator) -> NDArray[np.uint8]:
        """Waits until the job admits this newcomer, and returns the bytes of rank 0's state.

        It raises `MismatchError` if the job refuses it, and `LeftJob` if the job finishes first.
        """
        with _following_replacement(comm):
            return self._native.enter(comm._native)

    def settle(self, comm: Communicator) -> bool:
        """Returns whether a resize is due before training, and waits while the job is too small.

        Every rank must call this whenever the ranks have got the same state.
        """
        return self._native.settle(comm._native)

    def check(self, comm: Communicator) -> bool:
        """Returns whether a resize is due. Every rank must call this at each commit."""
        return self._native.check(comm._native)

    def resize(self, comm: Communicator, state: Callable[[], bytes | memoryview]) -> None:
        """Admits newcomers or lets ranks leave. Every rank must call this when a resize is due.

        Rank 0 calls `state` if there are newcomers. A rank that leaves raises `LeftJob`.
        """
        with _following_replacement(comm), ended_by_ctrl_c():
            self._native.resize(comm._native, lambda: np.frombuffer(state(), np.uint8))

    def finish(self) -> None:
        """Tells the launcher and waiting newcomers that all ranks have finished training."""
        self._native.finish()


@contextmanager
def _following_replacement(comm: Communicator) -> Iterator[None]:
    """Updates `comm` if the body replaces its native communicator, even if the body then fails."""
    before = comm._native.identity()
    try:
        yield
    finally:
        if comm._native.identity() != before:
            comm._adopt(comm._native)
            comm._replacements += 1
