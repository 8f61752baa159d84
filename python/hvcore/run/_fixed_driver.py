"""Decides for a job that never gains a rank. It has the interface of the elastic Driver."""

from ._decision import Decision, Worker
from ._layout import Place


class FixedDriver:
    """Starts a worker in each place. The job fails when it has lost more than `max_losses`."""

    def __init__(self, places: list[Place], max_losses: int = 0) -> None:
        self._unstarted = [Worker(place.rank, place) for place in places]
        self._running = len(places)
        self._max_losses = max_losses
        self._losses = 0
        self._failure: str | None = None

    def report(self, worker: Worker, line: str) -> None:
        pass

    def exited(self, worker: Worker, succeeded: bool, now: float) -> None:
        self._running -= 1
        self._losses += not succeeded
        if self._losses > self._max_losses:
            self._failure = self._describe_limit()

    def unreachable(self, worker: Worker, now: float) -> None:
        self._running -= 1
        self._failure = "the other ranks cannot start without it"

    def decide(self, now: float) -> Decision:
        start, self._unstarted = self._unstarted, []
        is_over = self._failure is not None or self._running == 0
        return Decision(start=start, failure=self._failure, is_over=is_over)

    def _describe_limit(self) -> str:
        if self._max_losses == 0:
            return "it needs all of its ranks"
        return f"it may lose only {self._max_losses} of its ranks"
