"""Decides which workers an elastic job starts and releases, and when it has failed.

This is pure logic. The caller starts the workers, reports what happens, and supplies the time.
"""

import enum
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ._blacklist import Blacklist
from ._decision import Decision, Slot, Worker
from ._layout import lay_out
from ._limits import Limits
from ._resets import ResetCounter
from ._roster import Roster

# A worker's report may be this many seconds late.
_REPORT_DELAY = 3.0


class _State(enum.Enum):
    STARTING = enum.auto()  # It is one of the first workers, and has not reported yet.
    JOINING = enum.auto()  # It is a newcomer that has not been admitted yet.
    MEMBER = enum.auto()
    LEFT = enum.auto()
    LATE = enum.auto()  # The job has finished before admitting it.
    FINISHED = enum.auto()
    CANCELLED = enum.auto()


_STATE_AFTER_REPORT = {
    "member": _State.MEMBER,
    "left": _State.LEFT,
    "late": _State.LATE,
    "finished": _State.FINISHED,
}


@dataclass
class _Progress:
    """What is known about a running worker."""

    state: _State
    is_released: bool = False  # It has been asked to leave, which it may be unable to do.
    is_rank_0: bool = False
    excluded_since: float | None = None

    @property
    def is_dismissed(self) -> bool:
        return self.is_released or self.state is _State.CANCELLED

    @property
    def is_member(self) -> bool:
        """Whether it has the job's state."""
        return self.state in (_State.STARTING, _State.MEMBER, _State.FINISHED)


class Driver:
    """Keeps a job on the slots that its hosts offer. Use it from one thread.

    With `hosts_are_fixed`, the job does not wait for slots unless a cooldown can bring some back.
    Without `uses_blacklist`, a failed worker's slot is only barred until its host is removed.
    """

    def __init__(
        self, limits: Limits, hosts_are_fixed: bool = False, uses_blacklist: bool = True
    ) -> None:
        self._uses_blacklist = uses_blacklist
        self._limits = limits
        self._can_gain_slots = not hosts_are_fixed or limits.cooldown is not None
        self._hosts: dict[str, int] = {}
        self._blacklist = Blacklist(limits.cooldown)
        # A member has failed on these hosts. Other hosts on the blacklist keep their workers.
        self._evacuated: set[str] = set()
        self._wanted: list[Slot] = []  # These slots should have workers. A change is a reset.
        self._given_up: set[Slot] = set()  # The workers of these slots left without being asked.
        self._reserved: set[Slot] | None = None  # With None, slots need no reservation.
        self._running: dict[Worker, _Progress] = {}
        self._roster = Roster()
        # These members have exited well during the training. The others may be about to do so too.
        self._departed: list[Worker] = []
        self._started = 0
        self._successes = 0
        self._resets = ResetCounter()
        self._has_begun = False
        self._has_succeeded = False  # The program has ended well without reporting that.
        self._has_trained = False  # A member has exited after the end of the training.
        self._time_short = 0.0  # The job has lacked slots for this long since it could last train.
        self._last_seen_short: float | None = None
        self._stateless_since: float | None = None
        self._last_exit = 0.0
        self._next = Decision()

    def set_hosts(self, hosts: Mapping[str, int]) -> None:
        """Gives the slots of every host that there is now. Known hosts keep their order."""
        self._hosts = {name: hosts[name] for name in [*self._hosts, *hosts] if name in hosts}
        self._given_up = set(filter(self._is_listed, self._given_up))

    def permitted_slots(self, now: float) -> list[Slot]:
        """Returns the slots that may have a worker, in the order of their hosts.

        A host that a worker has left without being asked goes last, since it may be about to stop.
        """
        in_use = {worker.slot for worker in self._staying()}
        deserted = {host for host, _ in self._given_up}
        permitted: list[Slot] = []
        for host in sorted(self._hosts, key=deserted.__contains__):
            slots: Iterable[Slot] = ((host, index) for index in range(self._hosts[host]))
            if self._blacklist.bars(host, now):
                kept = () if host in self._evacuated else in_use
                slots = sorted(slot for slot in kept if slot[0] == host and self._is_listed(slot))
            available = (slot for slot in slots if slot not in self._given_up)
            permitted += itertools.islice(available, self._limits.max_size)
        return permitted

    def expect_no_more_slots(self) -> None:
        """Makes the job fail at once, and not wait, if it has too few slots."""
        self._can_gain_slots = False

    def set_reserved(self, slots: Iterable[Slot]) -> None:
        """Limits the job to the slots that a scheduler has granted to it."""
        self._reserved = set(slots)

    def report(self, worker: Worker, line: str) -> None:
        """Takes each line of a worker's status file once, in order."""
        self._roster.report(worker.number, line)
        progress = self._running[worker]
        if progress.state is not _State.CANCELLED:
            progress.state = _STATE_AFTER_REPORT.get(line.partition(" ")[0], progress.state)
            progress.is_rank_0 |= line.startswith("member 0 ")
        if progress.is_member:
            self._resets.unjoined.discard(worker.slot)

    def exited(self, worker: Worker, succeeded: bool, now: float) -> None:
        """Reports the end of a worker, after the last line of its status file."""
        progress = self._running.pop(worker)
        state = progress.state
        self._last_exit = now
        self._successes += succeeded and progress.is_member
        if state is _State.FINISHED:
            self._has_trained = True
            if not succeeded:
                self._fail(f"rank {worker.number} failed after the training")
        elif succeeded and state is _State.MEMBER and not self._holders():
            self._has_succeeded = True
        elif state is _State.LATE or progress.is_dismissed:
            return
        elif state is _State.LEFT or (succeeded and state is _State.JOINING):
            self._given_up.add(worker.slot)
        elif succeeded and state is _State.MEMBER:
            self._departed.append(worker)
        elif succeeded:
            self._has_succeeded = True
        elif not self._is_finishing():
            self._handle_failure(worker, progress.is_member, now)
        elif progress.is_member and self._has_succeeded and not self._has_trained:
            self._fail(f"rank {worker.number} failed after another rank had ended")

    def unreachable(self, worker: Worker, now: float) -> None:
        """Reports, in place of exited(), that a worker could not be started at all.

        The first workers cannot meet without it, so they start again on the other hosts.
        """
        must_restart = self._running[worker].state is _State.STARTING
        self.exited(worker, False, now)
        if must_restart:
            self._next.notes.append("the job starts again without that host")
            self._cancel(list(self._running))
            self._has_begun = self._resets.has_lost_member = False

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
        is_all_barred = self._hosts and not self.permitted_slots(now)
        if self._started and is_all_barred and not self._limits.cooldown:
            self._fail("none of the hosts can be reached")
        slots = self._usable_slots(now)
        self._await_slots(len(slots), self._limits.start_size, now)
        if len(slots) >= self._limits.start_size:
            self._wanted = slots[: self._limits.max_size]
            self._start(self._wanted)
            self._has_begun, self._time_short = True, 0.0

    def _adjust(self, now: float) -> None:
        self._cancel_excluded(now)
        self._give_up_departed()
        if not self._holders():
            self._await_holder(now)
            return
        self._stateless_since = None
        self._choose_slots(now)
        self._release()
        self._restart_stranded()
        taken = {worker.slot for worker in [*self._running, *self._departed]}
        free = [slot for slot in self._wanted if slot not in taken]
        if self._limits.max_size is not None:
            # A worker that is leaving takes up room until it has left.
            free = free[: max(self._limits.max_size - self._occupied(), 0)]
        self._start(free)
        listed = [each for each in self._staying() if self._is_listed(each.slot)]
        available = len({*self._wanted, *(each.slot for each in listed)})
        self._await_slots(available, self._limits.min_size, now)
        # A slot whose newcomers keep failing must not restart the wait each time it comes back.
        working = sum(self._is_listed(each.slot) for each in self._holders())
        if min(available, working) >= self._limits.min_size:
            self._time_short = 0.0

    def _finish(self, now: float) -> None:
        awaited = [each for each in self._running.values() if each.is_member]
        if self._has_trained and now - self._last_exit > _REPORT_DELAY:
            # The job has finished without the other members, which are stopped or cut off.
            awaited = [each for each in awaited if each.state is _State.FINISHED]
        # A newcomer may have been admitted just before the end, and its report may be on its way.
        may_be_in = self._newcomers() and now - self._last_exit <= _REPORT_DELAY
        if not awaited and not may_be_in:
            self._next.cancel += self._running
            self._next.is_over = True
            # A program that reports nothing has not enforced the minimum itself.
            if not self._has_trained and self._successes < self._limits.min_size:
                self._fail(f"fewer than the minimum of {self._limits.min_size} ranks ended well")

    def _cancel_excluded(self, now: float) -> None:
        """Cancels the members that the others have gone on without, and counts them as failed."""
        for worker in self._holders():
            progress = self._running[worker]
            if not self._roster.has_excluded(worker.number):
                progress.excluded_since = None
            elif progress.excluded_since is None:
                progress.excluded_since = now
            elif now - progress.excluded_since > _REPORT_DELAY:
                note = f"killing rank {worker.number}, because the others have gone on without it"
                self._next.notes.append(note)
                self._cancel([worker])
                if not progress.is_released:
                    self._handle_failure(worker, True, now)

    def _give_up_departed(self) -> None:
        """Counts the departed as having left, once the others have gone on without them."""
        gone = {each for each in self._departed if self._roster.lacks(each.number)}
        self._given_up.update(each.slot for each in gone)
        self._departed = [each for each in self._departed if each not in gone]

    def _await_holder(self, now: float) -> None:
        """Fails the job, unless a newcomer may have taken the state and has yet to report that."""
        self._next.is_in_doubt = True
        if self._stateless_since is None:
            self._stateless_since = now
        if not self._newcomers() or now - self._stateless_since > _REPORT_DELAY:
            self._fail("no rank is left that has the job's state")

    def _choose_slots(self, now: float) -> None:
        """Updates the wanted slots, which stay the same as far as they can."""
        usable = self._usable_slots(now)
        # The whole job may be ending, so a departure is no change until the others have gone on.
        retained = {each.slot for each in self._departed}.difference(usable)
        is_usable = retained.union(usable).__contains__
        preferred = [*self._wanted, *(worker.slot for worker in self._staying()), *usable]
        wanted = list(filter(is_usable, dict.fromkeys(preferred)))[: self._limits.max_size]
        self._resets.update(set(self._wanted), set(wanted), retained)
        self._wanted = wanted
        if self._limits.reset_limit is not None and self._resets.count > self._limits.reset_limit:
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
            if self._running[worker].state is _State.JOINING:
                self._cancel([worker])
            else:
                self._running[worker].is_released = True
                self._next.release.append(worker)

    def _cancel(self, workers: list[Worker]) -> None:
        for worker in workers:
            self._running[worker].state = _State.CANCELLED
        self._next.cancel += workers

    def _start(self, slots: list[Slot]) -> None:
        if not slots:
            return
        earlier = [*self._unable_to_leave(), *self._staying()]
        hosts, local_ranks = zip(*(each.slot for each in earlier), *slots, strict=True)
        # Rank 0 may be one of the other newcomers by the time a newcomer looks for it.
        in_use = [*(each.place.host_name for each in self._running), *hosts]
        job_hosts = tuple(dict.fromkeys(in_use)) if self._has_begun else ()
        for place in lay_out(hosts, local_ranks)[-len(slots) :]:
            worker = Worker(self._started, place, job_hosts)
            self._started += 1
            state = _State.JOINING if worker.is_newcomer else _State.STARTING
            self._running[worker] = _Progress(state)
            self._next.start.append(worker)

    def _await_slots(self, available: int, needed: int, now: float) -> None:
        was_short_at = self._last_seen_short
        if was_short_at is not None:
            self._time_short += now - was_short_at
        self._last_seen_short = now if available < needed else None
        if available >= needed:
            return
        shortage = f"the job needs {needed} slots and has {available}"
        if not self._can_gain_slots:
            self._fail(shortage)
        elif self._time_short >= self._limits.timeout:
            self._fail(f"{shortage} after the elastic timeout of {self._limits.timeout:g} s")
        elif was_short_at is None:
            remaining = self._limits.timeout - self._time_short
            self._next.notes.append(f"{shortage}; waiting up to {remaining:g} s")

    def _handle_failure(self, worker: Worker, was_member: bool, now: float) -> None:
        """Bars the worker's host. A newcomer's failure costs the job no rank and no reset."""
        host = worker.place.host_name
        if not was_member:
            on_host = {slot for slot in self._wanted if slot[0] == host}
            self._resets.unjoined |= on_host - {each.slot for each in self._holders()}
        if not self._uses_blacklist:
            self._given_up.add(worker.slot)
            self._resets.has_lost_member |= was_member
            return
        if seconds := self._blacklist.add(host, worker.number, self._started, now):
            self._evacuated.discard(host)
            effect = "" if was_member else "; ranks that already run there stay"
            period = "good" if math.isinf(seconds) else f"{seconds:.0f} s"
            self._next.notes.append(f"host {host} is blacklisted for {period}{effect}")
        if was_member and host not in self._evacuated:
            self._evacuated.add(host)
            self._resets.has_lost_member = True

    def _is_finishing(self) -> bool:
        has_reported = any(each.state is _State.FINISHED for each in self._running.values())
        return has_reported or self._has_succeeded or self._has_trained

    def _fail(self, reason: str) -> None:
        self._next.failure = self._next.failure or reason

    def _usable_slots(self, now: float) -> list[Slot]:
        permitted = self.permitted_slots(now)
        return [slot for slot in permitted if self._reserved is None or slot in self._reserved]

    def _is_listed(self, slot: Slot) -> bool:
        host, index = slot
        return index < self._hosts.get(host, 0)

    def _occupied(self) -> int:
        """Returns how many workers count against the maximum.

        One that stays only until others replace it does not count, or they could never start.
        """
        wanted = set(self._wanted)
        running = self._running.items()
        count = sum(worker.slot in wanted or progress.is_dismissed for worker, progress in running)
        return count - len(self._unable_to_leave())

    def _holders(self) -> list[Worker]:
        """Returns the workers that have the state. A released one has it until it has left."""
        return [worker for worker, progress in self._running.items() if progress.is_member]

    def _unable_to_leave(self) -> list[Worker]:
        """Returns the released worker, if any, that must first pass the state to a newcomer."""
        return [] if self._members() else self._holders()[:1]

    def _staying(self) -> list[Worker]:
        return [worker for worker, progress in self._running.items() if not progress.is_dismissed]

    def _members(self) -> list[Worker]:
        return [worker for worker in self._staying() if self._running[worker].is_member]

    def _newcomers(self) -> list[Worker]:
        return [each for each in self._staying() if self._running[each].state is _State.JOINING]
