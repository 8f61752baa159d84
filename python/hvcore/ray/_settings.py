"""The settings of an executor, and the resources of each of its workers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from .._cluster.variables import user_variables
from .._errors import UsageError


class HostDiscovery(Protocol):
    def find_available_hosts_and_slots(self) -> Mapping[str, int]: ...


@dataclass
class Settings:
    """What `RayExecutor.create_settings` returns. Times are in seconds."""

    timeout_s: float = 30
    placement_group_timeout_s: float = 100
    nics: Iterable[str] | None = None
    discovery: HostDiscovery | None = None

    def variables(self, given: Mapping[str, object] | None) -> dict[str, str]:
        """Returns the variables for these settings, with the user's own."""
        return {"HVCORE_START_TIMEOUT": str(self.timeout_s)} | user_variables(given, self.nics)


@dataclass(frozen=True)
class Resources:
    """What Ray reserves for one worker."""

    cpus: float
    gpus: float

    def __post_init__(self) -> None:
        if not self.cpus > 0:
            raise UsageError(f"cpus_per_worker is {self.cpus}, but must be positive")

    def __str__(self) -> str:
        return f"{self.cpus:g} CPUs" + (f" and {self.gpus:g} GPUs" if self.gpus else "")

    def bundle(self, workers: int = 1) -> dict[str, float]:
        """Returns the resources of that many workers, under Ray's names."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus}
        return {name: amount * workers for name, amount in amounts.items() if amount}

    def slots_in(self, node: Mapping[str, float]) -> int:
        """Returns how many workers fit in a node's resources."""
        # Without the rounding, 0.3 CPUs would hold only two workers of 0.1.
        return min(int(round(node.get(name, 0) / one, 6)) for name, one in self.bundle().items())
