"""Runs one call on actors that come and go with the cluster's nodes."""

import functools
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .._cluster.variables import Location, forecast, places_of, shared_variables
from ..run import _growth
from ..run._decision import Worker
from ..run._driver import Driver
from ..run._environment import rank_variables
from ..run._job import Ending, Exit, Job
from ..run._limits import Limits
from ..run._process_groups import describe_status, start_thread
from ._elastic_worker import ElasticWorker
from ._reservations import Reservations
from ._settings import Resources
from ._worker import gpu_variables

Callback = Callable[[dict[str, Any]], object]

_ACTOR_CLASS = ray.remote(ElasticWorker)

# These are seconds.
_TIME_TO_END = 10.0
DISCOVERY_INTERVAL = 1.0
_TIME_FOR_NEIGHBOURS = 10.0  # A newcomer waits this long for Ray to start the earlier workers.


@dataclass(frozen=True)
class ElasticPlan:
    """What all runs of an elastic executor have in common."""

    limits: Limits
    resources: Resources
    variables: Mapping[str, str]
    start_timeout: float  # Ray gets this many seconds to start an actor.
    find_slots: Callable[[], dict[str, int]]
    reservations: Reservations


class _Actor:
    """A worker as the job sees it. It runs in the placement group of its slot."""

    def __init__(self, worker: Worker, resources: Resources, group: PlacementGroup) -> None:
        self.worker = worker
        self.group = group
        self.is_killed = threading.Event()
        placed = _ACTOR_CLASS.options(
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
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
    """One job. Each actor has a thread here, which passes its events on to the job's loop.

    Those threads call `log` with each pickled dict that a worker has logged.
    """

    def __init__(
        self, plan: ElasticPlan, call: Callable[[], Any], log: Callable[[bytes], None]
    ) -> None:
        self._plan = plan
        self._call = ray.put(call)  # Only Ray can pickle the references that a call may hold.
        self._log = log
        self._driver = Driver(plan.limits)
        self._job = Job(self._driver, self._start, say)
        self._actors: list[_Actor] = []  # Only the job's loop uses this.
        self._origin: Any = None  # This refers to the location of the first rank 0.
        self._threads: list[threading.Thread] = []
        self._has_ended = threading.Event()
        self._is_update_due = threading.Event()

    def stop(self) -> None:
        """Makes supervise() kill the actors and return. Any thread may call this."""
        self._job.forward(signal.SIGTERM)

    def supervise(self, hosts: dict[str, int]) -> Ending:
        """Runs the job's loop, which has the plan's reservations to itself until it returns."""
        try:
            self._update_slots(hosts)
            self._threads.append(start_thread(self._follow_discovery, hosts))
            return self._job.run()
        finally:
            self._has_ended.set()
            for actor in self._actors:
                actor.send_signal()
            # A thread that called Ray after the user's ray.shutdown() would start a new cluster.
            for thread in self._threads:
                thread.join(_TIME_TO_END)

    def _follow_discovery(self, hosts: dict[str, int]) -> None:
        problem = None
        while not self._has_ended.wait(DISCOVERY_INTERVAL):
            if not ray.is_initialized():
                self.stop()
                return
            if self._is_update_due.is_set():  # Slow updates must not pile up in the job's loop.
                continue
            try:
                hosts, problem = self._plan.find_slots(), None
            except Exception as error:
                if repr(error) != problem:
                    say(f"the discovery raised {error!r}; the hosts stay as they were")
                problem = repr(error)
            self._is_update_due.set()
            self._job.call_soon(functools.partial(self._update_slots, hosts))

    def _update_slots(self, hosts: dict[str, int]) -> None:
        reservations = self._plan.reservations
        occupied = {each.worker.slot for each in self._actors if not each.is_killed.is_set()}
        self._driver.set_hosts(hosts)
        reservations.update(hosts, self._driver.permitted_slots(time.monotonic()), occupied)
        self._driver.set_reserved(reservations.slots)
        # An actor that has yet to start would wait for its dead node until the timeout.
        held = reservations.groups
        for actor in self._actors:
            if actor.group not in held and not actor.is_killed.is_set():
                actor.send_signal()
        self._is_update_due.clear()

    def _start(self, worker: Worker) -> _Actor:
        group = self._plan.reservations.group_of(worker.slot)
        actor = _Actor(worker, self._plan.resources, group)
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
        status, outcome, has_begun = 1, None, False
        try:
            variables = self._variables(actor, actors, origin)
            ray.get(actor.handle.begin.remote([self._call], variables))
            has_begun = True
            status, outcome = self._forward_events(actor, history)
            what = describe_status(status)
            if outcome is not None and outcome.has_failed:  # The job may go on without this rank.
                say(str(outcome.error(worker.number)))
        except (Exception, SystemExit) as error:  # ray.shutdown() makes ray.get() raise the latter.
            what = f"{'was lost' if has_begun else 'could not be started'} ({error})"
        description = f"on {worker.place.host_name} {what}"
        try:
            actor.send_signal()
        finally:
            self._job.exited(Exit(worker, status, description, history, outcome, has_begun))

    def _variables(self, actor: _Actor, actors: list[_Actor], origin: Any) -> dict[str, str]:
        """Waits until Ray has started the worker, and those of `actors` that it must know of."""
        worker = actor.worker
        own = ray.get(actor.location, timeout=self._plan.start_timeout)
        if worker.is_newcomer:
            locations = [*_known_locations(actors[: actors.index(actor)]), own]
            place = forecast(worker, locations)
        else:
            first_actors = actors[: worker.place.size]
            locations = actor.wait_for_others([each.location for each in first_actors])
            place = places_of(locations)[worker.place.rank]
        first = actor.wait_for_others([origin])
        shared = shared_variables(first, self._plan.variables, self._plan.limits)
        search = _growth.newcomer_variables(worker.job_hosts)
        return shared | rank_variables(place) | search | gpu_variables(locations, own)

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
                    self._log(value)


def _known_locations(actors: list[_Actor]) -> list[Location]:
    """Returns the locations of those that are running. The others may never start."""
    wanted = [each.location for each in actors]
    ready, _ = ray.wait(wanted, num_returns=len(wanted), timeout=_TIME_FOR_NEIGHBOURS)
    locations = []
    for actor in actors:
        if actor.location in ready and not actor.is_killed.is_set():
            with suppress(RayError):
                locations.append(ray.get(actor.location))
    return locations


def say(message: str) -> None:
    print(f"hvcore: {message}", file=sys.stderr, flush=True)
