"""Runs a call on actors that come and go with the cluster's nodes."""

import functools
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from .._cluster.variables import Location, forecast, places_of, shared_variables
from ..run import _growth
from ..run._driver import Driver, Limits, Worker
from ..run._environment import rank_variables
from ..run._job import Exit, Job
from ..run._process_groups import describe_status, start_thread
from ._elastic_worker import ElasticWorker
from ._settings import Resources
from ._worker import gpu_variables

Callback = Callable[[dict[str, Any]], object]

_ACTOR_CLASS = ray.remote(ElasticWorker)

# These are seconds.
_TIME_TO_END = 10.0
_DISCOVERY_INTERVAL = 1.0
_TIME_FOR_NEIGHBOURS = 10.0  # A newcomer waits this long for Ray to place the earlier workers.


@dataclass(frozen=True)
class ElasticPlan:
    """What all runs of an elastic executor have in common."""

    limits: Limits
    resources: Resources
    find_slots: Callable[[], dict[str, int]]
    variables: Mapping[str, str]
    placement_timeout: float

    def wait_for_slots(self) -> None:
        deadline = time.monotonic() + self.limits.timeout
        while (found := sum(self.find_slots().values())) < self.limits.start_size:
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"the job needs {self.limits.start_size} slots of {self.resources} each, and "
                    f"has {found} after the elastic timeout of {self.limits.timeout:g} s"
                )
            time.sleep(_DISCOVERY_INTERVAL)


class _NoRoomError(Exception):
    """Ray has not placed one of the first workers."""


class _Actor:
    """A worker as the job sees it. It is pinned to the node that the driver has chosen."""

    def __init__(self, worker: Worker, resources: Resources) -> None:
        self.worker = worker
        self.is_killed = threading.Event()
        placed = _ACTOR_CLASS.options(
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            resources={f"node:{worker.place.host_name}": 0.001},
            scheduling_strategy="DEFAULT",  # This keeps it out of an enclosing placement group.
            max_concurrency=2,
        )
        self.handle: Any = placed.remote(worker.place.rank, worker.place.size)
        self.location = self.handle.location.remote()

    def send_signal(self, number: signal.Signals = signal.SIGKILL) -> None:
        """Kills the actor, whatever the signal."""
        self.is_killed.set()
        if ray.is_initialized():
            ray.kill(self.handle)

    def wait_for_others(self, locations: list[Any]) -> list[Location]:
        """Waits for other workers' locations. If one of those fails, so does the start of the job.

        The driver then cancels this worker, which must not seem to have failed before that.
        """
        try:
            return list(ray.get(locations))
        except RayError:
            self.is_killed.wait()
            raise

    def ask_to_leave(self) -> None:
        self.handle.ask_to_leave.remote()


class ElasticRun:
    """One job. Each actor has a thread here, which passes its events on to the job's loop."""

    def __init__(
        self, plan: ElasticPlan, call: Callable[[], Any], callbacks: Sequence[Callback]
    ) -> None:
        self._plan = plan
        self._call = ray.put(call)  # Only Ray can pickle the references that a call may hold.
        self._callbacks = callbacks
        self._driver = Driver(plan.limits)
        self._job = Job(self._driver, self._start, _say)
        self._actors: list[_Actor] = []  # Only the job's loop uses this.
        self._origin: Any = None  # This refers to the location of the first rank 0.
        self._threads: list[threading.Thread] = []
        self._has_ended = threading.Event()

    def results(self) -> list[Any]:
        """Runs the job, and returns the results of the workers that finish it."""
        self._driver.set_hosts(self._plan.find_slots())
        self._threads.append(start_thread(self._follow_discovery))
        try:
            return self._job.run().results(needs_all=False)
        finally:
            self._has_ended.set()
            for actor in self._actors:
                actor.send_signal()
            # A thread that called Ray after the user's ray.shutdown() would start a new cluster.
            for thread in self._threads:
                thread.join(_TIME_TO_END)

    def _follow_discovery(self) -> None:
        problem = None
        while not self._has_ended.wait(_DISCOVERY_INTERVAL):
            try:
                slots = self._plan.find_slots()
                self._job.call_soon(functools.partial(self._driver.set_hosts, slots))
                problem = None
            except Exception as error:
                if repr(error) != problem:
                    _say(f"the discovery raised {error!r}; the hosts stay as they were")
                problem = repr(error)

    def _start(self, worker: Worker) -> _Actor:
        actor = _Actor(worker, self._plan.resources)
        self._actors = [each for each in self._actors if not each.is_killed.is_set()] + [actor]
        if worker.place.rank == 0 and not worker.is_newcomer:
            self._origin = actor.location

        def follow() -> None:
            thread = start_thread(self._follow, actor, list(self._actors), self._origin)
            self._threads.append(thread)

        self._job.call_soon(follow)  # By then, all of the first workers have been started.
        return actor

    def _follow(self, actor: _Actor, actors: list[_Actor], origin: Any) -> None:
        worker, history = actor.worker, list[str]()
        status, outcome, has_begun, had_room = 1, None, False, True
        try:
            variables = self._variables(actor, actors, origin)
            ray.get(actor.handle.begin.remote([self._call], variables))
            has_begun = True
            status, outcome = self._forward_events(actor, history)
            what = describe_status(status)
        except Exception as error:
            had_room = not isinstance(error, _NoRoomError)
            what = f"{'was lost' if has_begun else 'could not be started'} ({error})"
        description = f"on {worker.place.host_name} {what}"
        try:
            actor.send_signal()
        finally:
            exit_ = Exit(worker, status, description, history, outcome, has_begun, had_room)
            self._job.exited(exit_)

    def _variables(self, actor: _Actor, actors: list[_Actor], origin: Any) -> dict[str, str]:
        """Waits until Ray has placed the worker, and those of `actors` that it must know of."""
        worker = actor.worker
        if worker.is_newcomer:
            own = ray.get(actor.location)
            locations = [*_known_locations(actors[: actors.index(actor)]), own]
            place = forecast(worker, locations)
        else:
            locations = self._first_locations(actor, actors)
            own, place = locations[worker.place.rank], places_of(locations)[worker.place.rank]
        first = actor.wait_for_others([origin])
        shared = shared_variables(first, self._plan.variables, self._plan.limits)
        search = _growth.newcomer_variables(worker.job_hosts)
        return shared | rank_variables(place) | search | gpu_variables(locations, own)

    def _first_locations(self, actor: _Actor, actors: list[_Actor]) -> list[Location]:
        timeout = self._plan.placement_timeout
        try:
            ray.get(actor.location, timeout=timeout)
        except RayError as error:
            # The first worker to time out makes the driver kill those that are still waiting.
            if not isinstance(error, GetTimeoutError) and not actor.is_killed.is_set():
                raise
            raise _NoRoomError(
                f"Ray could not give it {self._plan.resources} within {timeout:g} s"
            ) from None
        return actor.wait_for_others([each.location for each in actors[: actor.worker.place.size]])

    def _forward_events(self, actor: _Actor, history: list[str]) -> Any:
        """Returns the worker's status and outcome. It adds the worker's reports to `history`."""
        while True:
            for kind, value in ray.get(actor.handle.next_events.remote()):
                if kind == "exit":
                    return value
                if kind == "status":
                    history.append(value)
                    self._job.report(actor.worker, value)
                else:
                    self._job.call_soon(functools.partial(self._log, value))

    def _log(self, values: bytes) -> None:
        for callback in self._callbacks:
            callback(pickle.loads(values))


def _known_locations(actors: list[_Actor]) -> list[Location]:
    """Returns the locations of those that are running. Ray may never have room for the others."""
    wanted = [each.location for each in actors]
    ready, _ = ray.wait(wanted, num_returns=len(wanted), timeout=_TIME_FOR_NEIGHBOURS)
    locations = []
    for actor in actors:
        if actor.location in ready and not actor.is_killed.is_set():
            with suppress(RayError):
                locations.append(ray.get(actor.location))
    return locations


def _say(message: str) -> None:
    print(f"hvcore: {message}", file=sys.stderr, flush=True)
