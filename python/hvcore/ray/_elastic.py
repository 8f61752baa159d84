"""Reserves the slots that an elastic job starts with, and runs it."""

import functools
import itertools
import pickle
import queue
import random
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, TypeVar

import ray

from ..run._call import RankError
from ..run._driver import Driver
from ..run._limits import Limits
from ..run._process_groups import start_thread
from ._discovery import find_slots
from ._elastic_run import DISCOVERY_INTERVAL, Callback, ElasticPlan, ElasticRun, say
from ._reservations import Reservations
from ._settings import HostDiscovery, Resources

Result = TypeVar("Result")

# A job that cannot start yet frees its slots after about this many seconds, and then less often.
_TIME_TO_HOLD = 2.0
# Ray may need this many seconds to grant a freed slot to a job that is waiting for it.
_TIME_TO_PASS_ON = 1.5

_SHUT_DOWN = "the executor or Ray was shut down while the job was running"


class ElasticWorkers:
    """Runs one elastic job after another. `discovery` may replace Ray's own list of slots."""

    def __init__(
        self,
        limits: Limits,
        resources: Resources,
        discovery: HostDiscovery | None,
        variables: Mapping[str, str],
        start_timeout: float,
    ) -> None:
        self._limits = limits
        self._reservations = Reservations(resources, limits, may_add_nodes=discovery is None)
        find = functools.partial(find_slots, resources, discovery)
        self._plan = ElasticPlan(
            limits, resources, variables, start_timeout, find, self._reservations
        )
        self._run: ElasticRun | None = None
        self._is_closed = False  # close() has been called since the last job began.
        self._background: Future[Any] = Future()  # This is the last work on the reservations.
        # Ray would keep the groups of a dropped executor until the whole program ends.
        weakref.finalize(self, self._reservations.release).atexit = False

    def reserve(self) -> dict[str, int]:
        """Waits for the slots that a job starts with, and returns the slots of all hosts.

        If this fails, call close().
        """
        needed, resources = self._limits.start_size, self._plan.resources
        started = time.monotonic()
        next_release = _TIME_TO_HOLD * random.uniform(1, 2)
        for attempt in itertools.count():
            if self._is_closed:
                raise RankError(_SHUT_DOWN)
            hosts = self._plan.find_slots()
            self._in_background(functools.partial(self._reserve_on, hosts)).result()
            found, waited = len(self._reservations.slots), time.monotonic() - started
            if found >= needed:
                break
            shortage = f"the job needs {needed} slots of {resources} each, and has {found}"
            if waited >= self._limits.timeout:
                raise TimeoutError(
                    f"{shortage} after the elastic timeout of {self._limits.timeout:g} s; the "
                    f"hosts have {sum(hosts.values())}, including those that other work is using"
                )
            if attempt == 0:
                say(f"{shortage}; waiting up to {self._limits.timeout:g} s")
            if found and waited >= next_release:  # Two jobs may each hold what the other lacks.
                self._reservations.release()
                time.sleep(_TIME_TO_PASS_ON)
                next_release = waited * random.uniform(1.5, 2.5)
            time.sleep(DISCOVERY_INTERVAL * random.uniform(0.5, 1.5))
        return hosts

    def _reserve_on(self, hosts: dict[str, int]) -> None:
        driver = Driver(self._limits)
        driver.set_hosts(hosts)
        self._reservations.update(hosts, driver.permitted_slots(time.monotonic()), occupied=())

    def execute(self, call: Callable[[], Any], callbacks: Sequence[Callback]) -> list[Any]:
        """Runs a job, frees its slots, and returns the results of the workers that finish it.

        The callbacks may be slow, so they run on this thread and the job's loop on another.
        """
        logged: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._is_closed = False
        with closing(self):
            run = self._run = ElasticRun(self._plan, call, logged.put)
            hosts = self.reserve()
            ending = self._in_background(lambda: run.supervise(hosts))
            ending.add_done_callback(lambda _: logged.put(None))
            for values in iter(logged.get, None):
                for callback in callbacks:
                    callback(pickle.loads(values))
            if ending.result().status and (self._is_closed or not ray.is_initialized()):
                raise RankError(_SHUT_DOWN)
            return ending.result().results(needs_all=False)

    def close(self) -> None:
        """Ends any job and frees the slots. If it is interrupted, a second call does the rest."""
        self._is_closed = True
        if run := self._run:
            run.stop()
        self._await_background()
        self._run = None
        self._reservations.release()

    def _in_background(self, work: Callable[[], Result]) -> Future[Result]:
        """Runs `work` on a thread, where KeyboardInterrupt cannot make it lose a placement group.

        The thread is a daemon, because the program would wait at its exit for that of a pool.
        """
        self._await_background()
        future = self._background = Future[Result]()
        start_thread(self._complete, future, work)
        return future

    def _complete(self, future: Future[Result], work: Callable[[], Result]) -> None:
        """This is a method so that the finalizer cannot run before it has returned."""
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    def _await_background(self) -> None:
        if not self._background.cancel():
            self._background.exception()
