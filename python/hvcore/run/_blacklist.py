"""Keeps the hosts on which workers have failed out of an elastic job."""

import math
import random
from dataclasses import dataclass

# Workers of one host that fail within this many seconds count as one failure.
_SAME_FAILURE = 5.0


@dataclass(frozen=True)
class _Entry:
    failures: int
    since: float
    until: float
    next_worker: int


class Blacklist:
    """Bars hosts for good, or for a cooldown that doubles with each failure within a range."""

    def __init__(self, cooldown: tuple[float, float] | None) -> None:
        self._cooldown = cooldown
        self._entries: dict[str, _Entry] = {}

    def bars(self, host: str, now: float) -> bool:
        return host in self._entries and now < self._entries[host].until

    def add(self, host: str, worker: int, next_worker: int, now: float) -> float | None:
        """Records the failure of a worker, and returns for how many seconds its host is barred.

        It returns None if this is part of the host's previous failure. Workers are given by their
        numbers, and `next_worker` is the first that has not started.
        """
        last = self._entries.get(host)
        if last and worker < last.next_worker and now - last.since < _SAME_FAILURE:
            return None
        failures = last.failures + 1 if last else 1
        duration = math.inf
        if self._cooldown:
            low, high = self._cooldown
            duration = min(low * 2 ** min(failures, 12) + random.uniform(0, low), high)
        self._entries[host] = _Entry(failures, now, now + duration, next_worker)
        return duration
