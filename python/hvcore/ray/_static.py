"""Runs calls on a fixed set of actors, which live from one call to the next."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .._cluster.variables import by_host, places_of, shared_variables
from ..run._call import is_about_another_rank
from ..run._environment import rank_variables
from ..run._process_groups import start_thread
from ._groups import remove_groups
from ._settings import Resources
from ._worker import BaseHorovodWorker, gpu_variables

# After a call has failed on one rank, it gets this many seconds to end on the others.
_TIME_TO_END = 2.0


@dataclass(frozen=True)
class Placement:
    """The placement group that a job asks for."""

    bundles: int
    workers_per_bundle: int
    strategy: str
    may_use_current_group: bool


class StaticWorkers:
    """The actors of a job, in the order of their ranks."""

    def __init__(self) -> None:
        self._actors: list[Any] = []
        self._own_group: PlacementGroup | None = None
        self._settlers: list[threading.Thread] = []
        self.end_reason: str | None = None

    def place(
        self, placement: Placement, resources: Resources, user: Mapping[str, str], timeout: float
    ) -> None:
        """Makes the actors and gives them their variables. If this fails, call close()."""
        self._make_actors(placement, resources)
        try:
            locations = ray.get([each.location.remote() for each in self._actors], timeout=timeout)
        except GetTimeoutError:
            raise TimeoutError(
                f"Ray could not place {len(self._actors)} workers of {resources} each "
                f"({placement.strategy}) within {timeout:g} s; the cluster has "
                f"{ray.cluster_resources()}, of which {ray.available_resources()} is free"
            ) from None
        order = by_host(locations)
        self._actors = [self._actors[index] for index in order]
        locations = [locations[index] for index in order]
        shared = shared_variables(locations, user)
        updates = []
        for actor, place in zip(self._actors, places_of(locations), strict=True):
            own = rank_variables(place) | gpu_variables(locations, locations[place.rank])
            updates.append(actor.update_env_vars.remote(shared | own))
        self._collect(updates)

    def build(self, make: Callable[[], Any]) -> None:
        """Makes each worker's object, on all workers at once."""
        self._collect([each.start_executable.remote(make) for each in self._actors])

    def execute(self, function: Callable[[Any], Any], ranks: int | None = None) -> list[Any]:
        """Calls `function` with the object of each worker, or of the first `ranks` of them."""
        shared = ray.put(function)
        return self._collect([each.execute.remote(shared) for each in self._actors[:ranks]])

    def submit(self, function: Callable[[Any], Any]) -> list[Any]:
        """Starts what execute() does, and returns references to the results."""
        # The second value tells of a failure without bringing the result to the driver.
        shared = ray.put(lambda instance: (function(instance), None))
        pairs = [each.execute.options(num_returns=2).remote(shared) for each in self._actors]
        self._watch([ended for _, ended in pairs])
        return [result for result, _ in pairs]

    def end(self, reason: str) -> None:
        """Kills the actors and frees their resources. If it is interrupted, call it again."""
        self.end_reason = self.end_reason or reason
        actors, self._actors = self._actors, []
        if not ray.is_initialized():  # They have ended, and any call would start a new cluster.
            return
        for actor in actors:
            with suppress(ValueError):  # The actor belonged to a cluster that has been shut down.
                ray.kill(actor)
        if group := self._own_group:
            remove_groups([group])
            self._own_group = None

    def close(self) -> None:
        """Ends the actors, and returns when no thread uses Ray any more."""
        self.end("shutdown() was called")
        for thread in self._settlers:
            thread.join()

    def _make_actors(self, placement: Placement, resources: Resources) -> None:
        group = ray.util.get_current_placement_group() if placement.may_use_current_group else None
        if group is None:
            bundles = [resources.bundle(placement.workers_per_bundle)] * placement.bundles
            group = self._own_group = ray.util.placement_group(bundles, placement.strategy)
        actor_class = ray.remote(BaseHorovodWorker)
        size = placement.bundles * placement.workers_per_bundle
        for index in range(size):
            bundle = index // placement.workers_per_bundle if group is self._own_group else -1
            placed = actor_class.options(
                num_cpus=resources.cpus,
                num_gpus=resources.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            )
            self._actors.append(placed.remote(index, size))

    def _watch(self, calls: Sequence[Any]) -> None:
        """Has a thread deal with the first failure, so that no reference waits for that rank."""
        is_first = threading.Lock()

        def settle() -> None:
            with suppress(Exception):  # The caller gets the error from its own references.
                self._collect(calls)

        def check(future: Future[Any]) -> None:
            if future.exception() and not self.end_reason and is_first.acquire(blocking=False):
                self._settlers.append(start_thread(settle))

        for call in calls:
            call.future().add_done_callback(check)

    def _collect(self, calls: Sequence[Any]) -> list[Any]:
        """Returns the results of one call on each rank, or raises the error of the rank at fault.

        It ends the actors if one has died, or if the call has failed and some are still in it.
        Those would wait for the failed rank, and take its next call for the rest of this one.
        """
        try:
            results, errors = _wait(calls)
        except KeyboardInterrupt:
            self.end("a call was interrupted")
            raise
        if not errors:
            return [results[rank] for rank in range(len(calls))]
        rank = min(errors, key=lambda each: _distance_from_cause(errors[each]))
        if not isinstance(errors[rank], RayTaskError):
            self.end(f"rank {rank} was lost")
        elif len(results) + len(errors) < len(calls):
            self.end(f"a call had failed on rank {rank} and went on running on other ranks")
        raise errors[rank]


def _wait(calls: Sequence[Any]) -> tuple[dict[int, Any], dict[int, RayError]]:
    """Returns the results and the errors by rank, in the order of their arrival.

    After an error, it does not wait long for the other ranks.
    """
    running = {call: rank for rank, call in enumerate(calls)}
    results: dict[int, Any] = {}
    errors: dict[int, RayError] = {}
    deadline = None
    while running:
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready, _ = ray.wait(list(running), timeout=timeout)
        if not ready:
            break
        rank = running.pop(ready[0])
        try:
            results[rank] = ray.get(ready[0])
        except RayError as error:
            errors[rank] = error
            deadline = deadline or time.monotonic() + _TIME_TO_END
    return results, errors


def _distance_from_cause(error: RayError) -> int:
    """Orders a lost rank first, then a rank's own exception, then one about another rank."""
    if not isinstance(error, RayTaskError):
        return 0
    return 2 if is_about_another_rank(error.cause) else 1
