"""The workers of a job, and what a driver decides about them."""

from dataclasses import dataclass, field

from ._layout import Place

# A slot is room for one worker. It is given by its host and its number on that host.
Slot = tuple[str, int]


@dataclass(frozen=True)
class Worker:
    """One process of a job. Workers are numbered in the order in which they start.

    `place` describes the job when the worker starts. A newcomer joins a job that is running, and
    looks for it on `job_hosts`.
    """

    number: int
    place: Place
    job_hosts: tuple[str, ...] = ()

    @property
    def is_newcomer(self) -> bool:
        return bool(self.job_hosts)

    @property
    def slot(self) -> Slot:
        return self.place.host_name, self.place.local_rank


@dataclass
class Decision:
    """What the caller must do now."""

    start: list[Worker] = field(default_factory=list)
    release: list[Worker] = field(default_factory=list)  # Ask these to leave at a commit.
    cancel: list[Worker] = field(default_factory=list)  # Kill these, which are not in the job.
    notes: list[str] = field(default_factory=list)  # Show these to the user.
    failure: str | None = None  # The job has failed for this reason, so end all workers.
    is_in_doubt: bool = False  # The job fails unless a newcomer turns out to have its state.
    is_over: bool = False  # The job has failed or finished.
