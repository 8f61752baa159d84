"""Decides which workers an elastic job starts and releases, and when it has failed.

This is pure logic. The caller starts the workers, reports what happens, and supplies the time.
"""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._errors import UsageError
from ._layout import Place, lay_out

_Slot = tuple[str, int]

# Workers of one host that fail within this many seconds count as one failure.
_SAME_FAILURE = 5.0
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
class _Ban:
    failures: int
    since: float
    until: float
    first_later_worker: int


class Driver:
    """Keeps a job on the slots that its hosts offer. Use it from one thread.

    With `hosts_are_fixed`, the job does not wait for slots unless a cooldown can bring some back.
    """

    def __init__(self, limits: Limits, hosts_are_fixed: bool = False) -> None:
        self._limits = limits
        self._can_gain_slots = not hosts_are_fixed or limits.cooldown is not None
        self._hosts: dict[str, int] = {}
        self._blacklist: dict[str, _Ban] = {}
        self._wanted: list[_Slot] = []  # These slots should have workers. A change is a reset.
        self._given_up: set[_Slot] = set()  # The workers of these slots left without being asked.
        self._running: list[Worker] = []
        self._joining: set[Worker] = set()
        self._leaving: set[Worker] = set()
        self._last_reports: dict[Worker, str] = {}
        self._trained: set[Worker] = set()  # These have reported the end of the training.
        self._started = 0
        self._resets = 0
        self._has_begun = False
        self._has_lost_worker = False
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
        self._last_reports[worker] = word = line.partition(" ")[0].strip()
        if word in ("member", "finished"):
            self._joining.discard(worker)
        if word == "finished":
            self._trained.add(worker)

    def admitted(self, worker: Worker) -> None:
        """Reports that a newcomer has joined the job and has its state."""
        self.report(worker, "member")

    def exited(self, worker: Worker, succeeded: bool, now: float) -> None:
        """Reports the end of a worker, after the last line of its status file."""
        is_member, was_dismissed = worker not in self._joining, worker in self._leaving
        word = self._forget(worker)
        self._last_exit = now
        self._has_trained = self._has_trained or word == "finished"
        if word == "finished" and not succeeded:
            self._fail(f"rank {worker.number} failed after the training")
        elif word == "late" or (was_dismissed and word != "finished"):
            return
        elif word == "left" or (succeeded and not is_member):
            self._given_up.add(worker.slot)
        elif succeeded:
            self._has_succeeded = True
        elif not self._is_finishing():
            self._ban(worker, now)
        elif is_member and self._has_succeeded and not self._has_trained:
            self._fail(f"rank {worker.number} failed after another rank had ended")

    def unreachable(self, worker: Worker, now: float) -> None:
        """Reports, in place of exited(), that a worker could not be started at all.

        The first workers cannot meet without it, so they start again on the other hosts.
        """
        must_restart = not worker.is_newcomer and worker not in self._leaving
        self.exited(worker, False, now)
        if must_restart:
            self._joining.update(self._running)
            self._dismiss(self._staying())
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
        if self._blacklist and self._hosts and not slots and not self._limits.cooldown:
            self._fail("none of the hosts can be reached")
        self._await_slots(len(slots), self._limits.start_size, now)
        if len(slots) >= self._limits.start_size:
            self._wanted = slots[: self._limits.max_size]
            self._start(self._wanted)
            self._has_begun = True

    def _adjust(self, now: float) -> None:
        if not self._members():
            if not self._joining or now - self._last_exit > _REPORT_DELAY:
                self._fail("no rank is left that has the job's state")
            return
        self._choose_slots(now)
        self._release()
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
        if self._has_trained and now - self._last_exit > _REPORT_DELAY:
            # The job has finished without these, which are stopped or cut off.
            self._joining.update(set(self._running) - self._trained)
        if all(worker in self._joining for worker in self._running):
            self._next.cancel += self._running
            self._next.is_over = True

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
        members = [worker for worker in spare if worker not in self._joining]
        needed = []
        if secure < self._limits.min_size:
            # These are on a blacklisted host, but they work, and the job would stop without them.
            needed = [worker for worker in members if self._is_listed(worker.slot)]
        if not secure and not needed:
            needed = members[:1]  # This one must hand the state to a newcomer.
        self._dismiss([worker for worker in spare if worker not in needed])

    def _dismiss(self, workers: list[Worker]) -> None:
        for worker in workers:
            self._leaving.add(worker)
            (self._next.cancel if worker in self._joining else self._next.release).append(worker)

    def _start(self, slots: list[_Slot]) -> None:
        if not slots:
            return
        hosts, local_ranks = zip(*(each.slot for each in self._staying()), *slots, strict=True)
        job_hosts = tuple(dict.fromkeys(each.place.host_name for each in self._running))
        for place in lay_out(hosts, local_ranks)[-len(slots) :]:
            worker = Worker(self._started, place, job_hosts)
            self._started += 1
            self._running.append(worker)
            self._next.start.append(worker)
            if worker.is_newcomer:
                self._joining.add(worker)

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

    def _ban(self, worker: Worker, now: float) -> None:
        host = worker.place.host_name
        last = self._blacklist.get(host)
        if last and worker.number < last.first_later_worker and now - last.since < _SAME_FAILURE:
            return
        self._has_lost_worker = True
        failures = last.failures + 1 if last else 1
        duration, period = float("inf"), "for good"
        if self._limits.cooldown:
            low, high = self._limits.cooldown
            duration = min(low * 2 ** min(failures, 12) + random.uniform(0, low), high)
            period = f"for {duration:.0f} s"
        self._blacklist[host] = _Ban(failures, now, now + duration, self._started)
        self._next.notes.append(f"host {host} is blacklisted {period}")

    def _forget(self, worker: Worker) -> str | None:
        """Removes a worker, and returns the first word of its last report."""
        self._running.remove(worker)
        self._joining.discard(worker)
        self._leaving.discard(worker)
        self._trained.discard(worker)
        return self._last_reports.pop(worker, None)

    def _is_finishing(self) -> bool:
        return self._has_succeeded or self._has_trained or "finished" in self._last_reports.values()

    def _fail(self, reason: str) -> None:
        self._next.failure = self._next.failure or reason

    def _usable_slots(self, now: float) -> list[_Slot]:
        return [
            (host, index)
            for host, slots in self._hosts.items()
            if host not in self._blacklist or now >= self._blacklist[host].until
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
        return sum(each.slot in wanted or each in self._leaving for each in self._running)

    def _staying(self) -> list[Worker]:
        return [worker for worker in self._running if worker not in self._leaving]

    def _members(self) -> list[Worker]:
        return [worker for worker in self._staying() if worker not in self._joining]
