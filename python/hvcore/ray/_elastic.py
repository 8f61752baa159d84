"""Runs a call on actors that come and go with the cluster's nodes."""

import functools
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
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
from ..run._job import Exit, Job
from ..run._limits import Limits
from ..run._process_groups import describe_status, start_thread
from ._discovery import find_slots
from ._elastic_worker import ElasticWorker
from ._reservations import Reservations
from ._settings import HostDiscovery, Resources
from ._worker import gpu_variables

Callback = Callable[[dict[str, Any]], object]

_ACTOR_CLASS = ray.remote(ElasticWorker)

# These are seconds.
_TIME_TO_END = 10.0
_DISCOVERY_INTERVAL = 1.0
_TIME_FOR_NEIGHBOURS = 10.0  # A newcomer waits this long for Ray to start the earlier workers.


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
        self.limits = limits
        self.resources = resources
        self.variables = variables
        self.start_timeout = start_timeout  # Ray gets this many seconds to start an actor.
        self.find_slots = functools.partial(find_slots, resources, discovery)
        self.reservations = Reservations(resources, limits, may_add_nodes=discovery is None)

    def reserve(self) -> dict[str, int]:
        """Waits for the slots that a job starts with, and returns the slots of all hosts.

        If this fails, call close().
        """
        driver = Driver(self.limits)
        deadline = time.monotonic() + self.limits.timeout
        while True:
            driver.set_hosts(hosts := self.find_slots())
            self.reservations.update(hosts, driver.permitted_slots(time.monotonic()), occupied=())
            if (found := len(self.reservations.slots)) >= self.limits.start_size:
                return hosts
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"the job needs {self.limits.start_size} slots of {self.resources} each, and "
                    f"has {found} after the elastic timeout of {self.limits.timeout:g} s; the "
                    f"hosts have {sum(hosts.values())}, including those that other work is using"
                )
            time.sleep(_DISCOVERY_INTERVAL)

    def execute(self, call: Callable[[], Any], callbacks: Sequence[Callback]) -> list[Any]:
        """Runs a job, frees its slots, and returns the results of the workers that finish it."""
        with closing(self):
            return _Run(self, call, callbacks).results(self.reserve())

    def close(self) -> None:
        self.reservations.release()


class _Actor:
    """A worker as the job sees it. It runs in the placement group of its slot."""

    def __init__(self, worker: Worker, resources: Resources, group: PlacementGroup) -> None:
        self.worker = worker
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


class _Run:
    """One job. Each actor has a thread here, which passes its events on to the job's loop."""

    def __init__(
        self, workers: ElasticWorkers, call: Callable[[], Any], callbacks: Sequence[Callback]
    ) -> None:
        self._workers = workers
        self._call = ray.put(call)  # Only Ray can pickle the references that a call may hold.
        self._callbacks = callbacks
        self._driver = Driver(workers.limits)
        self._job = Job(self._driver, self._start, _say)
        self._actors: list[_Actor] = []  # Only the job's loop uses this.
        self._origin: Any = None  # This refers to the location of the first rank 0.
        self._threads: list[threading.Thread] = []
        self._has_ended = threading.Event()
        self._is_update_due = threading.Event()

    def results(self, hosts: dict[str, int]) -> list[Any]:
        self._update_slots(hosts)
        self._threads.append(start_thread(self._follow_discovery, hosts))
        try:
            return self._job.run().results(needs_all=False)
        finally:
            self._has_ended.set()
            for actor in self._actors:
                actor.send_signal()
            # A thread that called Ray after the user's ray.shutdown() would start a new cluster.
            for thread in self._threads:
                thread.join(_TIME_TO_END)

    def _follow_discovery(self, hosts: dict[str, int]) -> None:
        problem = None
        while not self._has_ended.wait(_DISCOVERY_INTERVAL):
            if self._is_update_due.is_set():  # Slow updates must not pile up in the job's loop.
                continue
            try:
                hosts, problem = self._workers.find_slots(), None
            except Exception as error:
                if repr(error) != problem:
                    _say(f"the discovery raised {error!r}; the hosts stay as they were")
                problem = repr(error)
            self._is_update_due.set()
            self._job.call_soon(functools.partial(self._update_slots, hosts))

    def _update_slots(self, hosts: dict[str, int]) -> None:
        reservations = self._workers.reservations
        occupied = {each.worker.slot for each in self._actors if not each.is_killed.is_set()}
        self._driver.set_hosts(hosts)
        reservations.update(hosts, self._driver.permitted_slots(time.monotonic()), occupied)
        self._driver.set_reserved(reservations.slots)
        self._is_update_due.clear()

    def _start(self, worker: Worker) -> _Actor:
        group = self._workers.reservations.group_of(worker.slot)
        actor = _Actor(worker, self._workers.resources, group)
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
        except Exception as error:
            what = f"{'was lost' if has_begun else 'could not be started'} ({error})"
        description = f"on {worker.place.host_name} {what}"
        try:
            actor.send_signal()
        finally:
            self._job.exited(Exit(worker, status, description, history, outcome, has_begun))

    def _variables(self, actor: _Actor, actors: list[_Actor], origin: Any) -> dict[str, str]:
        """Waits until Ray has started the worker, and those of `actors` that it must know of."""
        worker = actor.worker
        own = ray.get(actor.location, timeout=self._workers.start_timeout)
        if worker.is_newcomer:
            locations = [*_known_locations(actors[: actors.index(actor)]), own]
            place = forecast(worker, locations)
        else:
            first_actors = actors[: worker.place.size]
            locations = actor.wait_for_others([each.location for each in first_actors])
            place = places_of(locations)[worker.place.rank]
        first = actor.wait_for_others([origin])
        shared = shared_variables(first, self._workers.variables, self._workers.limits)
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
                    self._job.call_soon(functools.partial(self._log, value))

    def _log(self, values: bytes) -> None:
        for callback in self._callbacks:
            callback(pickle.loads(values))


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


def _say(message: str) -> None:
    print(f"hvcore: {message}", file=sys.stderr, flush=True)
