"""RayExecutor, which checks its arguments and passes each call to a static or an elastic job."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from .._cluster import check_counts
from .._errors import UsageError
from ..run._limits import Limits
from ._elastic import ElasticWorkers
from ._elastic_run import Callback
from ._settings import Resources, Settings
from ._static import Placement, StaticWorkers

Result = TypeVar("Result")


class RayExecutor:
    """Runs functions on the ranks of a job, each of which is an actor of Ray.

    Give `num_workers` or `num_hosts` for a static job, or `min_workers` for an elastic one.
    docs/python-ray.md describes the parameters.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> Settings:
        """Returns settings for the constructor. The two about ssh are ignored, as none is used."""
        return Settings(timeout_s, placement_group_timeout_s, nics)

    def __init__(
        self,
        settings: Settings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        check_counts(
            num_workers=num_workers,
            num_hosts=num_hosts,
            num_workers_per_host=num_workers_per_host,
            min_workers=min_workers,
            max_workers=max_workers,
        )
        if max_workers is not None and min_workers is None:
            raise UsageError("max_workers needs min_workers")
        if min_workers and (num_workers or num_hosts):
            raise UsageError("min_workers is for an elastic job; omit num_workers and num_hosts")
        if gpus_per_worker is not None and (gpus_per_worker < 1 if use_gpu else gpus_per_worker):
            raise UsageError("gpus_per_worker needs use_gpu=True, and must then be at least 1")
        self.settings = settings or Settings()
        self._resources = Resources(cpus_per_worker, (gpus_per_worker or 1) if use_gpu else 0)
        self._placements = [
            Placement(count, workers, strategy, use_current_placement_group)
            for count, workers, strategy in [
                (num_workers, 1, "PACK"),
                (num_hosts, num_workers_per_host, "STRICT_SPREAD"),
            ]
            if count
        ]
        self._limits = None
        if min_workers:
            cooldown: Any = None if cooldown_range is None else tuple(cooldown_range)
            self._limits = Limits(
                min_workers, min_workers, max_workers, elastic_timeout, reset_limit, cooldown
            )
        self._overrides_discovery = override_discovery
        self._make_executable: Callable[[], Any] = lambda: None
        self._started: StaticWorkers | ElasticWorkers | None = None

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Makes the workers of a static job, or reserves the slots of an elastic one.

        Each worker gets `extra_env_vars`, and then makes one `executable_cls` for `execute`. Raises
        TimeoutError if the cluster has no room in time.
        """
        if isinstance(self._started, StaticWorkers) and not self._started.end_reason:
            raise UsageError("the executor has been started already; call shutdown() first")
        self.shutdown()  # An elastic executor may hold slots.
        self._make_executable = functools.partial(
            executable_cls or (lambda *_, **__: None),
            *executable_args or (),
            **executable_kwargs or {},
        )
        variables = self.settings.variables(extra_env_vars)
        try:
            if self._limits is None:
                self._start_static(variables)
            else:
                self._start_elastic(self._limits, variables)
        except BaseException:
            self.shutdown()
            raise

    def run(
        self,
        fn: Callable[..., Result],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] | None = None,
    ) -> list[Result]:
        """Calls `fn(*args, **kwargs)` on every worker, and returns the results by rank."""
        return self.execute(_bind(fn, args, kwargs), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Starts what `run` does, and returns Ray's references to the results."""
        return self._static_workers("run_remote").submit(_bind(fn, args, kwargs))

    def execute(
        self, fn: Callable[[Any], Result], callbacks: Iterable[Callback] | None = None
    ) -> list[Result]:
        """Calls `fn` with each worker's `executable_cls` or None, and returns the results by rank.

        In an elastic job, `callbacks` get what the workers pass to `ray_logger.log`.
        """
        if not isinstance(self._started, ElasticWorkers):
            return self._static_workers("execute").execute(fn)
        make = self._make_executable
        return self._started.execute(lambda: fn(make()), list(callbacks or ()))

    def execute_single(self, fn: Callable[[Any], Result]) -> Result:
        """Does what `execute` does on rank 0 alone, and returns that rank's result."""
        result: Result = self._static_workers("execute_single").execute(fn, ranks=1)[0]
        return result

    def shutdown(self) -> None:
        """Ends the workers and frees their resources. `start` may then be called again.

        If it is interrupted, a second call does the rest.
        """
        if started := self._started:
            started.close()
            self._started = None

    def _start_static(self, variables: dict[str, str]) -> None:
        if len(self._placements) != 1:
            raise UsageError("give exactly one of num_workers, num_hosts and min_workers")
        timeout = self.settings.placement_group_timeout_s
        workers = self._started = StaticWorkers()
        workers.place(self._placements[0], self._resources, variables, timeout)
        workers.build(self._make_executable)

    def _start_elastic(self, limits: Limits, variables: dict[str, str]) -> None:
        discovery = None if self._overrides_discovery else self.settings.discovery
        if discovery is None and not self._overrides_discovery:
            raise UsageError("override_discovery=False needs settings.discovery")
        timeout = self.settings.placement_group_timeout_s
        workers = ElasticWorkers(limits, self._resources, discovery, variables, timeout)
        self._started = workers
        workers.reserve()

    def _static_workers(self, method: str) -> StaticWorkers:
        if self._started is None:
            raise UsageError("the executor has no workers; call start() first")
        if isinstance(self._started, ElasticWorkers):
            raise UsageError(f"an elastic executor has no {method}; use run or execute")
        if reason := self._started.end_reason:
            raise UsageError(f"the workers were ended because {reason}; call start() again")
        return self._started


def _bind(
    fn: Callable[..., Result], args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callable[[Any], Result]:
    """Returns a function for `execute` that makes this call."""
    call = functools.partial(fn, *(() if args is None else args), **kwargs or {})
    return lambda _: call()
