"""The limits that a user sets on an elastic job."""

from dataclasses import dataclass

from .._errors import UsageError


@dataclass(frozen=True)
class Limits:
    """The limits of an elastic job. Times are in seconds, and None means no limit."""

    start_size: int
    min_size: int
    max_size: int | None = None
    timeout: float = 600
    reset_limit: int | None = None
    cooldown: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.min_size <= self.start_size:
            raise UsageError(
                f"the minimum is {self.min_size} ranks, but must be from 1 to the "
                f"{self.start_size} that the job starts with"
            )
        if self.max_size is not None and self.max_size < self.start_size:
            raise UsageError(
                f"the maximum is {self.max_size} ranks, but the job starts with {self.start_size}"
            )
        if not self.timeout > 0:
            raise UsageError(f"the elastic timeout is {self.timeout}, but must be positive")
        if self.reset_limit is not None and self.reset_limit < 0:
            raise UsageError(f"the reset limit is {self.reset_limit}, but cannot be negative")
        if self.cooldown is not None and not (
            len(self.cooldown) == 2 and 1 <= self.cooldown[0] <= self.cooldown[1] <= 3600
        ):
            raise UsageError(
                f"the cooldown range is {self.cooldown}, but must be two numbers of seconds from "
                "1 to 3600, the lower one first"
            )
