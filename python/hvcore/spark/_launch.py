"""Runs a job whose ranks are the attempts of Spark's tasks."""

import itertools
import threading
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from pyspark import RDD

from .._cluster.variables import Location, by_host, forecast, places_of, shared_variables
from ..run import _growth
from ..run._call import RankError
from ..run._decision import Worker
from ..run._driver import Driver
from ..run._environment import rank_variables
from ..run._fixed_driver import FixedDriver
from ..run._job import Job
from ..run._layout import Place, lay_out
from ..run._limits import Limits
from ..run._output import Console
from ._agent import Agent
from ._attempt import Attempt
from ._link import Link
from ._tasks import Tasks


class Launch:
    """One run of a job, with a task for each partition of `rdd`. It is elastic if it has `limits`.

    To the elastic driver, each attempt is a host with one slot, which disappears when it ends.
    """

    def __init__(
        self,
        rdd: "RDD[Any]",
        limits: Limits | None,
        variables: Mapping[str, str],
        console: Console,
        is_verbose: bool,
    ) -> None:
        self._rdd = rdd
        self._task_count = rdd.getNumPartitions()
        self._limits = limits
        self._variables = dict(variables)
        self._console = console
        self._is_verbose = is_verbose
        self._driver = Driver(limits, uses_blacklist=False) if limits else None
        fixed = FixedDriver(lay_out([str(rank) for rank in range(self._task_count)]))
        self._job = Job(self._driver or fixed, self._start, self._say)
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._connected: list[Attempt] = []  # This is guarded by _changed.
        # Only the job's loop uses the following.
        self._offered: dict[str, Attempt] = {}  # The elastic driver knows of these.
        self._first: list[tuple[Attempt, Place]] = []
        self._finished = 0

    def results(
        self, call: bytes, executable: str | None, passes_rows: bool, start_timeout: float
    ) -> list[Any]:
        """Runs the job, and returns the results by rank."""
        is_elastic = self._limits is not None
        with closing(Tasks(self._rdd.context, self._serve)) as tasks:
            agent = Agent(tasks.address, tasks.key, call, executable, passes_rows, is_elastic)
            tasks.submit(self._rdd.mapPartitionsWithIndex(agent), on_failure=self._wake)
            self._choose_first(tasks, start_timeout)
            ending = self._job.run()
            if self._finished == self._task_count:
                tasks.wait()
            if ending.status and tasks.error:
                ending.reports.append(f"Spark has ended the tasks: {_summary(tasks.error)}")
        return ending.results(needs_all=not is_elastic)

    def _choose_first(self, tasks: Tasks, timeout: float) -> None:
        """Waits for the attempts that the job starts with, and gives them their places."""
        needed = self._limits.start_size if self._limits else self._task_count
        with self._changed:
            self._changed.wait_for(
                lambda: tasks.error or len(self._by_partition()) >= needed, timeout
            )
            found = [attempt for _, attempt in sorted(self._by_partition().items())]
        if tasks.error:
            raise RankError(f"Spark could not start the tasks: {_summary(tasks.error)}")
        if len(found) < needed:
            raise TimeoutError(
                f"Spark started only {len(found)} of {needed} tasks within {timeout:g} s; they "
                "must all run at once, so the cluster needs room for that many"
            )
        found = [found[index] for index in by_host([each.location for each in found])]
        locations = [each.location for each in found]
        self._first = list(zip(found, places_of(locations), strict=True))
        self._variables = shared_variables(locations, self._variables, self._limits)
        self._offer(found)

    def _start(self, worker: Worker) -> Attempt:
        variables = dict(self._variables)
        if worker.is_newcomer:
            attempt = self._offered[worker.place.host_name]
            others = [each.location for each in self._offered.values() if each.worker]
            place = forecast(worker, [*others, attempt.location])
            variables |= _growth.newcomer_variables(map(_address_in, worker.job_hosts))
        else:
            attempt, place = self._first[worker.place.rank]
        attempt.start(worker, variables | rank_variables(place))
        return attempt

    def _serve(self, link: Link, partition: int, location: Location) -> None:
        """Follows one attempt, on a thread of its own."""
        attempt = Attempt(f"{location.address}#{next(self._numbers)}", link, partition, location)
        with self._changed:
            self._connected.append(attempt)
            self._changed.notify()
        self._job.call_soon(lambda: self._offer([*self._offered.values(), attempt]))
        try:
            attempt.follow(self._console, self._job.report)
        finally:
            with self._changed:
                self._connected.remove(attempt)
            self._job.call_soon(lambda: self._handle_end(attempt))

    def _handle_end(self, attempt: Attempt) -> None:
        """Withdraws the attempt's slot and reports its exit, with no decision between the two."""
        self._offer([each for each in self._offered.values() if each is not attempt])
        if attempt.worker is not None:
            exit_ = attempt.describe_exit(attempt.worker)
            self._finished += exit_.status == 0
            # Spark makes no new attempt at a task whose rank has left in good order.
            remaining = self._task_count - self._finished
            if self._driver and self._limits and remaining < self._limits.min_size:
                self._driver.expect_no_more_slots()
            self._job.handle_exit(exit_)

    def _offer(self, attempts: list[Attempt]) -> None:
        if self._driver is not None:
            self._offered = {each.name: each for each in attempts}
            self._driver.set_hosts(dict.fromkeys(self._offered, 1))

    def _by_partition(self) -> dict[int, Attempt]:
        """Returns the newest attempt of each task. With speculation, a task can have two."""
        return {each.partition: each for each in self._connected}

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _say(self, message: str) -> None:
        if self._is_verbose:
            self._console.show("stderr", "hvcore: ", [f"{message}\n".encode(errors="replace")])


def _address_in(attempt_name: str) -> str:
    return attempt_name.partition("#")[0]


def _summary(error: Exception) -> str:
    """Returns the message of one of Spark's errors, without Java's stack."""
    return str(error).partition("\n\tat ")[0]
