"""Runs jobs on Ray's actors, with the interface of horovod.ray."""

from .._cluster import needing_extra

with needing_extra("ray", module="ray"):
    from . import ray_logger
    from ._executor import RayExecutor
    from ._old_executor import ElasticRayExecutor
    from ._worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor", "ray_logger"]
