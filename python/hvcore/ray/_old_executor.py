"""Horovod's older interface to an elastic job on Ray."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..run._function import unless_renamed
from ._elastic_run import Callback
from ._executor import RayExecutor, Result
from ._settings import Settings


@dataclass
class ElasticSettings(Settings):
    """What `ElasticRayExecutor.create_settings` returns."""

    min_num_proc: int | None = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600
    cooldown_range: Sequence[float] | None = None


class ElasticRayExecutor:
    """A `RayExecutor` with `min_workers`, under older names."""

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> ElasticSettings:
        """`kwargs` set further fields, such as `cooldown_range`. Others only cause a warning."""
        settings = ElasticSettings(
            min_num_proc=unless_renamed(min_np, "min_np", min_num_proc, "min_num_proc"),
            max_num_proc=unless_renamed(max_np, "max_np", max_num_proc, "max_num_proc"),
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            timeout_s=timeout_s,
            nics=nics,
        )
        for name, value in kwargs.items():
            if not hasattr(settings, name):
                warnings.warn(f"hvcore ignores the setting {name}", stacklevel=2)
            setattr(settings, name, value)
        return settings

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        self.settings = settings
        self._variables = env_vars
        self._executor = RayExecutor(
            settings,
            cpus_per_worker=cpus_per_slot,
            use_gpu=use_gpu,
            gpus_per_worker=gpus_per_slot,
            min_workers=settings.min_num_proc,
            max_workers=settings.max_num_proc,
            reset_limit=settings.reset_limit,
            cooldown_range=settings.cooldown_range,
            elastic_timeout=settings.elastic_timeout,
            override_discovery=override_discovery,
        )

    def start(self) -> None:
        """Reserves the slots."""
        self._executor.start(extra_env_vars=self._variables)

    def run(
        self, worker_fn: Callable[[], Result], callbacks: Iterable[Callback] | None = None
    ) -> list[Result]:
        """Calls `worker_fn()` on every worker, and returns the results of those that finish."""
        return self._executor.run(worker_fn, callbacks=callbacks)
