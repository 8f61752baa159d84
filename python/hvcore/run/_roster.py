"""Works out from the workers' reports which of them the job consists of."""

import itertools
from typing import NamedTuple


class _Report(NamedTuple):
    order: int
    rank: int
    size: int


class Roster:
    """Follows the lines `member RANK SIZE`, which every rank writes after each change of the job.

    A line does not say which change it belongs to, and the lines of different workers arrive in any
    order. So a group is known only once all ranks of the newest line's size have been reported.
    Workers are given by their numbers.
    """

    def __init__(self) -> None:
        self._order = itertools.count()
        self._reports: dict[int, _Report] = {}  # These are the workers' last, the newest last.
        self._group: set[int] = set()
        self._group_start = 0  # This is the order of the group's first report.
        self._is_changing = False

    def report(self, worker: int, line: str) -> None:
        """Takes each line of a worker's status file once, in order."""
        match line.split():
            case ["member", rank, size] if rank.isdecimal() and size.isdecimal():
                self._reports.pop(worker, None)
                self._reports[worker] = _Report(next(self._order), int(rank), int(size))
                self._find_group(int(size))

    def lacks(self, worker: int) -> bool:
        """Returns whether a group is known, and the last one does not have this worker."""
        return bool(self._group) and worker not in self._group

    def has_excluded(self, worker: int) -> bool:
        """Returns whether the newest group is known, and has formed since the worker reported."""
        last = self._reports.get(worker)
        is_silent = last is None or last.order < self._group_start
        return is_silent and self.lacks(worker) and not self._is_changing

    def _find_group(self, size: int) -> None:
        by_rank = {each.rank: worker for worker, each in self._reports.items() if each.size == size}
        self._is_changing = len(by_rank) != size
        if not self._is_changing:
            self._group = set(by_rank.values())
            self._group_start = min(self._reports[worker].order for worker in self._group)
