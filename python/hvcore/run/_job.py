"""Supervises the workers of a job, however they are started.

One loop takes the events of all workers from a queue, and does what the job's driver decides.
"""

import queue
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from ._call import Outcome, RankError, first_error
from ._decision import Decision, Worker
from ._driver import Driver
from ._fixed_driver import FixedDriver
from ._roster import Roster

TERMINATING_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT]

# After a rank has failed, the others get this many seconds to report their own errors.
_TIME_TO_REPORT = 2.0
# They then get SIGTERM, and this many seconds later SIGKILL.
_TIME_TO_EXIT = 5.0
_DECISION_INTERVAL = 0.25


class Process(Protocol):
    """A worker that has been started. Neither method blocks, and both may come after its end."""

    def send_signal(self, number: signal.Signals) -> None: ...

    def ask_to_leave(self) -> None: ...


@dataclass(frozen=True)
class Exit:
    """How a worker ended."""

    worker: Worker
    status: int  # This is as a shell gives it, so 128 plus the number of a fatal signal.
    description: str  # This completes a sentence that begins with "rank 3".
    history: list[str] = field(default_factory=list)  # These are the lines of its status file.
    outcome: Outcome | None = None
    was_reached: bool = True

    def __str__(self) -> str:
        return f"rank {self.worker.number} {self.description}"

    @property
    def has_joined(self) -> bool:
        has_reported = any(line.startswith("member ") for line in self.history)
        return has_reported or not self.worker.is_newcomer

    @property
    def has_left(self) -> bool:
        return self.history[-1:] in (["left"], ["late"])

    @property
    def last_rank(self) -> int:
        ranks = [line.split()[1] for line in self.history if line.startswith("member ")]
        return int(ranks[-1]) if ranks else self.worker.place.rank


@dataclass
class Ending:
    """How a job ended. `exits` leaves out the workers that were killed and have no outcome."""

    status: int = 0
    reports: list[str] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    culprit: Exit | None = None  # This exit ended the job.
    roster: Roster = field(default_factory=Roster)

    def results(self, needs_all: bool) -> list[Any]:
        """Returns the results of a function by the ranks' last numbers, or raises a RankError."""
        if self.status:
            raise self._error()
        results = []
        for each in sorted(filter(self._was_in_job, self.exits), key=lambda each: each.last_rank):
            if each.status == 0 and each.outcome:
                results.append(each.outcome.result(each.worker.number))
            elif needs_all:
                raise RankError(f"{each} before the function returned", each.worker.number)
        if not results:
            raise RankError("every rank exited before the function returned")
        return results

    def _was_in_job(self, exit_: Exit) -> bool:
        """Returns whether a worker was still a rank after the job's last resize or recovery."""
        if "finished" in exit_.history:
            return True
        return exit_.has_joined and not (exit_.has_left or self.roster.lacks(exit_.worker.number))

    def _error(self) -> RankError:
        suspects: list[Exit] = []
        earlier: list[Exit] = []
        for each in self.exits:
            # A worker that the job has gone on without may be slow, and so be the last to exit.
            is_only_cause = each is self.culprit and not any(other.status for other in suspects)
            (suspects if is_only_cause or self._was_in_job(each) else earlier).append(each)
        error = self._blame(suspects)
        # An earlier exception may explain why the job has run out of ranks.
        if raised := first_error(_outcomes(reversed(earlier))):
            error.args = (f"{error}\n\nThe job had gone on after this error: {raised}",)
        return error

    def _blame(self, suspects: list[Exit]) -> RankError:
        summary = "\n".join(self.reports)
        outcomes = _outcomes(suspects)
        raised = first_error(outcomes)
        # If the ranks only noticed that another had died, the death is what the user must see.
        deaths = [each for each in suspects if each.status and not each.outcome]
        if raised is None or (deaths and outcomes[raised.rank or 0].is_secondary):
            culprit = deaths[0] if deaths and self.culprit else self.culprit
            lines = [str(each) for each in deaths if str(each) not in summary] + self.reports
            return RankError("\n".join(lines), culprit.worker.number if culprit else None)
        raised.args = (f"{raised}\n\n{summary}",)
        return raised


def _outcomes(exits: Iterable[Exit]) -> dict[int, Outcome]:
    return {each.worker.number: each.outcome for each in exits if each.outcome}


class Job:
    """Runs a job. `start` starts a worker, and `say` shows a message to the user.

    Each worker must lead to one call of exited() or handle_exit(). Any thread may call the methods
    other than run() and handle_exit().
    """

    def __init__(
        self,
        driver: Driver | FixedDriver,
        start: Callable[[Worker], Process],
        say: Callable[[str], None],
    ) -> None:
        self._driver = driver
        self._start = start
        self._say = say
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running: dict[Worker, Process] = {}
        self._cancelled: set[Worker] = set()
        self._lines_reported: Counter[Worker] = Counter()
        # These are the signals that will be sent to all ranks, each with its time, earliest first.
        self._scheduled_signals: list[tuple[float, signal.Signals]] = []
        self._is_over = False  # The driver has nothing more to decide.
        self._is_stopping = False  # A signal that ends ranks has been sent.
        self._answers_by_leaving = False  # A rank has left since that signal.
        self._ending = Ending()

    def call_soon(self, function: Callable[[], None]) -> None:
        """Makes the loop call `function`, which may then use the driver."""
        self._events.put(function)

    def report(self, worker: Worker, line: str) -> None:
        """Passes on the next line of a worker's status file."""
        self.call_soon(lambda: self._handle_report(worker, line))

    def exited(self, exit_: Exit) -> None:
        self.call_soon(lambda: self.handle_exit(exit_))

    def forward(self, number: signal.Signals) -> None:
        """Sends a signal to all workers. A signal handler may call this."""
        self.call_soon(lambda: self._handle_signal(number))

    def run(self) -> Ending:
        """Returns when all workers have ended. KeyboardInterrupt ends them, and then propagates."""
        try:
            self._loop()
        except KeyboardInterrupt:
            self._stop(128 + signal.SIGINT, delay=0)
            self._loop()
            raise
        return self._ending

    def _loop(self) -> None:
        self._decide()
        while self._running or not self._is_over:
            with suppress(queue.Empty):
                self._events.get(timeout=_DECISION_INTERVAL)()
            while self._scheduled_signals and self._scheduled_signals[0][0] <= time.monotonic():
                self._signal_all(self._scheduled_signals.pop(0)[1])
            if self._events.empty():
                self._decide()

    def _decide(self, failed: Exit | None = None) -> None:
        """Does what the driver decides. `failed` is a failure that it has just been told of."""
        if self._is_over:
            return
        decision = self._driver.decide(time.monotonic())
        if decision.failure:
            cause = f"{failed}, which ended the job: " if failed else ""
            self._ending.reports.append(cause + decision.failure)
            self._ending.culprit = failed
            self._stop(failed.status if failed else 1, _TIME_TO_REPORT if failed else 0)
            return
        if failed:
            goes_on = failed.was_reached and not decision.is_in_doubt
            self._say(f"{failed}; the others go on" if goes_on else str(failed))
        self._carry_out(decision)

    def _carry_out(self, decision: Decision) -> None:
        for note in decision.notes:
            self._say(note)
        for worker in decision.cancel:
            self._cancelled.add(worker)
            self._running[worker].send_signal(signal.SIGKILL)
        for worker in decision.release:
            self._say(f"asking rank {worker.number} on {worker.place.host_name} to leave")
            self._running[worker].ask_to_leave()
        for worker in decision.start:
            if worker.is_newcomer:
                self._say(f"starting rank {worker.number} on {worker.place.host_name}")
            self._running[worker] = self._start(worker)
        self._is_over = decision.is_over

    def _handle_report(self, worker: Worker, line: str) -> None:
        if worker in self._running:
            self._lines_reported[worker] += 1
            self._answers_by_leaving |= line == "left" and self._is_stopping
            self._ending.roster.report(worker.number, line)
            self._driver.report(worker, line)

    def handle_exit(self, exit_: Exit) -> None:
        """Does at once what exited() leaves to the loop. Call it only on the loop's thread."""
        worker = exit_.worker
        for line in exit_.history[self._lines_reported[worker] :]:
            self._handle_report(worker, line)
        self._running.pop(worker, None)  # KeyboardInterrupt may have come before it was entered.
        is_own_doing = self._is_stopping or worker in self._cancelled
        has_failed = exit_.status != 0 and not is_own_doing and not exit_.has_left
        if not is_own_doing or exit_.outcome:
            self._ending.exits.append(exit_)
        if self._is_over:
            # Later failures are reported too, since the rank at fault may not be the first to exit.
            if has_failed:
                self._ending.reports.append(f"{exit_} as well")
            if self._answers_by_leaving and len(self._running) == 1:
                self._kill_last_rank()
            return
        if exit_.was_reached:
            self._driver.exited(worker, exit_.status == 0, time.monotonic())
        else:
            self._driver.unreachable(worker, time.monotonic())
        self._decide(exit_ if has_failed else None)

    def _handle_signal(self, number: signal.Signals) -> None:
        self._signal_all(number)
        if number in TERMINATING_SIGNALS and not self._ending.status:
            self._ending.status, self._is_over = 128 + number, True
        elif number in TERMINATING_SIGNALS:  # The job is already ending, so kill it at once.
            self._signal_all(signal.SIGKILL)

    def _kill_last_rank(self) -> None:
        """The ranks answer a signal by leaving the job, which the last one cannot do."""
        if not self._scheduled_signals:
            self._say(f"the last rank cannot leave, and will be killed in {_TIME_TO_EXIT:g} s")
            self._scheduled_signals = [(time.monotonic() + _TIME_TO_EXIT, signal.SIGKILL)]

    def _stop(self, status: int, delay: float) -> None:
        self._ending.status, self._is_over = status, True
        first = time.monotonic() + delay
        self._scheduled_signals = [(first, signal.SIGTERM), (first + _TIME_TO_EXIT, signal.SIGKILL)]

    def _signal_all(self, number: signal.Signals) -> None:
        self._is_stopping = self._is_stopping or number in [*TERMINATING_SIGNALS, signal.SIGKILL]
        for process in self._running.values():
            process.send_signal(number)
