"""The class of the actors that are the ranks of a job."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import ray

from .._cluster.variables import Location, locate

Result = TypeVar("Result")


class BaseHorovodWorker:
    """One rank of a job. `RayExecutor` makes an actor of this class for each rank."""

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.executable: Any = None
        os.environ.update(HOROVOD_RANK=str(world_rank), HOROVOD_SIZE=str(world_size))
        os.environ["HOROVOD_HOSTNAME"] = self.hostname()

    def __repr__(self) -> str:
        """Ray shows this in the traceback of an exception."""
        return f"<rank {os.environ.get('HOROVOD_RANK')}>"

    def hostname(self) -> str:
        return socket.gethostname()

    def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def get_gpu_ids(self) -> list[Any]:
        """Returns the GPUs that Ray has reserved for this worker."""
        return list(ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        return dict(os.environ)

    def start_executable(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Makes the object that `execute` passes to its function."""
        if executable_cls is not None:
            self.executable = executable_cls(*executable_args or (), **executable_kwargs or {})

    def execute(self, func: Callable[[Any], Result]) -> Result:
        return func(self.executable)

    def location(self) -> Location:
        return locate(self.node_id(), ray.util.get_node_ip_address(), self.get_gpu_ids())


def gpu_variables(locations: Sequence[Location], own: Location) -> dict[str, str]:
    """Returns what shows a worker the GPUs of all workers on its node, in the order of their ranks.

    Its local rank then picks its own GPU, and NCCL can reach those of the others directly.
    """
    gpus = [gpu for each in locations if each.host == own.host for gpu in each.gpus]
    return {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpus))} if gpus else {}
