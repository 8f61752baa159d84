"""Decides which workers an elastic job starts and releases, and when it has failed.

This is pure logic. The caller starts the workers, reports what happens, and supplies the time.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._errors import UsageError
from ._blacklist import Blacklist
from ._layout import Place, lay_out

_Slot = tuple[str, int]

# The report that a newcomer has joined may be this many seconds late.
_REPORT_DELAY = 3.0


@dataclass(frozen=True)
class Limits:
    """The limits of an elastic job. Times are in seconds, and None means no limit."""

    start_size: int
    min_size: int
    max_size: int | None = None
    timeout: float = 600
    reset_limit: int | None = None
    cooldown: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.min_size <= self.start_size:
            raise UsageError(
                f"the minimum is {self.min_size} ranks, but must be from 1 to the "
                f"{self.start_size} that the job starts with"
            )
        if self.max_size is not None and self.max_size < self.start_size:
            raise UsageError(
                f"the maximum is {self.max_size} ranks, but the job starts with {self.start_size}"
            )
        if not self.timeout > 0:
            raise UsageError(f"the elastic timeout is {self.timeout}, but must be positive")
        if self.reset_limit is not None and self.reset_limit < 0:
            raise UsageError(f"the reset limit is {self.reset_limit}, but cannot be negative")
        if self.cooldown is not None and not (
            len(self.cooldown) == 2 and 1 <= self.cooldown[0] <= self.cooldown[1] <= 3600
        ):
            raise UsageError(
                f"the cooldown range is {self.cooldown}, but must be two numbers of seconds from "
                "1 to 3600, the lower one first"
            )


@dataclass(frozen=True)
class Worker:
    """One process of a job. Workers are numbered in the order in which they start.

    `place` describes the job when the worker starts. A newcomer joins a job that is running, and
    looks for it on `job_hosts`.
    """

    number: int
    place: Place
    job_hosts: tuple[str, ...] = ()

    @property
    def is_newcomer(self) -> bool:
        return bool(self.job_hosts)

    @property
    def slot(self) -> _Slot:
        return self.place.host_name, self.place.local_rank


@dataclass
class Decision:
    """What the caller must do now."""

    start: list[Worker] = field(default_factory=list)
    release: list[Worker] = field(default_factory=list)  # Ask these to leave at a commit.
    cancel: list[Worker] = field(default_factory=list)  # Kill these, which have not joined.
    notes: list[str] = field(default_factory=list)  # Show these to the user.
    failure: str | None = None  # The job has failed for this reason, so end all workers.
    is_over: bool = False  # The job has failed or finished.


@dataclass
class _Progress:
    """What is known about a running worker."""

    is_member: bool
    is_dismissed: bool = False  # It has been released or cancelled.
    is_rank_0: bool = False
    has_trained: bool = False  # It has reported the end of the training.
    last_word: str = ""  # This is the first word of its last report.


class Driver:
    """Keeps a job on the slots that its hosts offer. Use it from one thread.

    With `hosts_are_fixed`, the job does not wait for slots unless a cooldown can bring some back.
    """

    def __init__(self, limits: Limits, hosts_are_fixed: bool = False) -> None:
        self._limits = limits
        self._can_gain_slots = not hosts_are_fixed or limits.cooldown is not None
        self._hosts: dict[str, int] = {}
        self._blacklist = Blacklist(limits.cooldown)
        self._wanted: list[_Slot] = []  # These slots should have workers. A change is a reset.
        self._given_up: set[_Slot] = set()  # The workers of these slots left without being asked.
        self._running: dict[Worker, _Progress] = {}
        self._started = 0
        self._successes = 0
        self._resets = 0
        self._has_begun = False
        self._has_lost_worker = False  # This is a loss that has not been counted as a reset yet.
        self._has_succeeded = False  # A member has exited with status 0.
        self._has_trained = False  # A member has exited after the end of the training.
        self._short_since: float | None = None
        self._last_exit = 0.0
        self._next = Decision()

    def set_hosts(self, hosts: Mapping[str, int]) -> None:
        """Gives the slots of every host that there is now. Known hosts keep their order."""
        self._hosts = {name: hosts[name] for name in [*self._hosts, *hosts] if name in hosts}
        self._given_up = set(filter(self._is_listed, self._given_up))

    def report(self, worker: Worker, line: str) -> None:
        """Passes on the last line of a worker's status file. A repeat does no harm."""
        progress = self._running[worker]
        progress.last_word = word = line.partition(" ")[0].strip()
        progress.is_member |= word in ("member", "finished")
        progress.is_rank_0 |= line.startswith("member 0 ")
        progress.has_trained |= word == "finished"

    def exited(self, worker: Worker, succeeded: bool, now: float) -> None:
        """Reports the end of a worker, after the last line of its status file."""
        progress = self._running.pop(worker)
        word = progress.last_word
        self._last_exit = now
        self._successes += succeeded and word not in ("left", "late")
        self._has_trained |= word == "finished"
        if word == "finished" and not succeeded:
            self._fail(f"rank {worker.number} failed after the training")
        elif word == "late" or (progress.is_dismissed and word != "finished"):
            return
        elif word == "left" or (succeeded and not progress.is_member):
            self._given_up.add(worker.slot)
        elif succeeded:
            self._has_succeeded = True
        elif not self._is_finishing():
            self._blacklist_host(worker, now)
        elif progress.is_member and self._has_succeeded and not self._has_trained:
            self._fail(f"rank {worker.number} failed after another rank had ended")

    def unreachable(self, worker: Worker, now: float) -> None:
        """Reports, in place of exited(), that a worker could not be started at all.

        The first workers cannot meet without it, so they start again on the other hosts.
        """
        must_restart = self._running[worker].is_member
        self.exited(worker, False, now)
        if must_restart:
            self._next.notes.append("the job starts again without that host")
            for progress in self._running.values():
                progress.is_member = False
            self._dismiss(list(self._running))
            self._has_begun = self._has_lost_worker = False

    def decide(self, now: float) -> Decision:
        """Returns what to do. Call it after each report, and about once a second."""
        if self._is_finishing():
            self._finish(now)
        elif self._has_begun:
            self._adjust(now)
        elif not self._running:
            self._begin(now)
        decision, self._next = self._next, Decision()
        if decision.failure:
            return Decision(notes=decision.notes, failure=decision.failure, is_over=True)
        return decision

    def _begin(self, now: float) -> None:
        slots = self._usable_slots(now)
        if self._started and self._hosts and not slots and not self._limits.cooldown:
            self._fail("none of the hosts can be reached")
        self._await_slots(len(slots), self._limits.start_size, now)
        if len(slots) >= self._limits.start_size:
            self._wanted = slots[: self._limits.max_size]
            self._start(self._wanted)
            self._has_begun = True

    def _adjust(self, now: float) -> None:
        if not self._members():
            if not self._newcomers() or now - self._last_exit > _REPORT_DELAY:
                self._fail("no rank is left that has the job's state")
            return
        self._choose_slots(now)
        self._release()
        self._restart_stranded()
        taken = {worker.slot for worker in self._running}
        free = [slot for slot in self._wanted if slot not in taken]
        if self._limits.max_size is not None:
            # A worker that is leaving takes up room until it has left.
            free = free[: max(self._limits.max_size - self._occupied(), 0)]
        self._start(free)
        listed = [each for each in self._staying() if self._is_listed(each.slot)]
        available = len({*self._wanted, *(each.slot for each in listed)})
        self._await_slots(available, self._limits.min_size, now)

    def _finish(self, now: float) -> None:
        awaited = [each for each in self._running.values() if each.is_member]
        if self._has_trained and now - self._last_exit > _REPORT_DELAY:
            # The job has finished without the other members, which are stopped or cut off.
            awaited = [each for each in awaited if each.has_trained]
        # A newcomer may have been admitted just before the end, and its report may be on its way.
        may_be_in = self._newcomers() and now - self._last_exit <= _REPORT_DELAY
        if not awaited and not may_be_in:
            self._next.cancel += self._running
            self._next.is_over = True
            # A program that reports nothing has not enforced the minimum itself.
            if not self._has_trained and self._successes < self._limits.min_size:
                self._fail(f"fewer than the minimum of {self._limits.min_size} ranks ended well")

    def _choose_slots(self, now: float) -> None:
        """Updates the wanted slots, which stay the same as far as they can."""
        usable = self._usable_slots(now)
        is_usable = set(usable).__contains__
        preferred = [*self._wanted, *(worker.slot for worker in self._staying()), *usable]
        wanted = list(filter(is_usable, dict.fromkeys(preferred)))[: self._limits.max_size]
        if wanted != self._wanted or self._has_lost_worker:
            self._resets += 1
        self._wanted, self._has_lost_worker = wanted, False
        if self._limits.reset_limit is not None and self._resets > self._limits.reset_limit:
            self._fail(f"the job has exceeded its reset limit of {self._limits.reset_limit}")

    def _release(self) -> None:
        """Dismisses the workers whose slots are not wanted, unless the job needs them."""
        wanted = set(self._wanted)
        secure = sum(worker.slot in wanted for worker in self._members())
        spare = [worker for worker in self._staying() if worker.slot not in wanted]
        members = [worker for worker in spare if self._running[worker].is_member]
        needed = []
        if secure < self._limits.min_size:
            # These are on a blacklisted host, but they work, and the job would stop without them.
            needed = [worker for worker in members if self._is_listed(worker.slot)]
        if not secure and not needed:
            needed = members[:1]  # This one must hand the state to a newcomer.
        self._dismiss([worker for worker in spare if worker not in needed])

    def _restart_stranded(self) -> None:
        """Cancels the newcomers that cannot find the job, because rank 0 is now on a newer host."""
        for first, progress in self._running.items():
            if progress.is_rank_0:
                host = first.place.host_name
                self._dismiss([each for each in self._newcomers() if host not in each.job_hosts])

    def _dismiss(self, workers: list[Worker]) -> None:
        for worker in workers:
            progress = self._running[worker]
            progress.is_dismissed = True
            (self._next.release if progress.is_member else self._next.cancel).append(worker)

    def _start(self, slots: list[_Slot]) -> None:
        if not slots:
            return
        hosts, local_ranks = zip(*(each.slot for each in self._staying()), *slots, strict=True)
        # Rank 0 may be one of the other newcomers by the time a newcomer looks for it.
        in_use = [*(each.place.host_name for each in self._running), *hosts]
        job_hosts = tuple(dict.fromkeys(in_use)) if self._has_begun else ()
        for place in lay_out(hosts, local_ranks)[-len(slots) :]:
            worker = Worker(self._started, place, job_hosts)
            self._started += 1
            self._running[worker] = _Progress(is_member=not worker.is_newcomer)
            self._next.start.append(worker)

    def _await_slots(self, available: int, needed: int, now: float) -> None:
        if available >= needed:
            self._short_since = None
            return
        shortage = f"the job needs {needed} slots and has {available}"
        if not self._can_gain_slots:
            self._fail(shortage)
        elif self._short_since is None:
            self._short_since = now
            self._next.notes.append(f"{shortage}; waiting up to {self._limits.timeout:g} s")
        elif now - self._short_since >= self._limits.timeout:
            self._fail(f"{shortage} after the elastic timeout of {self._limits.timeout:g} s")

    def _blacklist_host(self, worker: Worker, now: float) -> None:
        host = worker.place.host_name
        if seconds := self._blacklist.add(host, worker.number, self._started, now):
            self._has_lost_worker = True
            period = "good" if math.isinf(seconds) else f"{seconds:.0f} s"
            self._next.notes.append(f"host {host} is blacklisted for {period}")

    def _is_finishing(self) -> bool:
        has_reported = any(each.last_word == "finished" for each in self._running.values())
        return has_reported or self._has_succeeded or self._has_trained

    def _fail(self, reason: str) -> None:
        self._next.failure = self._next.failure or reason

    def _usable_slots(self, now: float) -> list[_Slot]:
        return [
            (host, index)
            for host, slots in self._hosts.items()
            if not self._blacklist.bars(host, now)
            for index in range(min(slots, self._limits.max_size or slots))
            if (host, index) not in self._given_up
        ]

    def _is_listed(self, slot: _Slot) -> bool:
        host, index = slot
        return index < self._hosts.get(host, 0)

    def _occupied(self) -> int:
        """Returns how many workers count against the maximum.

        One that stays only until others replace it does not count, or they could never start.
        """
        wanted = set(self._wanted)
        running = self._running.items()
        return sum(worker.slot in wanted or progress.is_dismissed for worker, progress in running)

    def _staying(self) -> list[Worker]:
        return [worker for worker, progress in self._running.items() if not progress.is_dismissed]

    def _members(self) -> list[Worker]:
        return [worker for worker in self._staying() if self._running[worker].is_member]

    def _newcomers(self) -> list[Worker]:
        return [worker for worker in self._staying() if not self._running[worker].is_member]
