"""Describes what one worker runs, on this host or on another."""

from dataclasses import dataclass, field
from typing import IO, Protocol

from ._decision import Worker
from ._job import Exit
from ._output import Console
from ._process_groups import ProcessGroups


class Supervisor(Protocol):
    """Takes a worker's events from any thread, as a Job does."""

    def report(self, worker: Worker, line: str) -> None: ...

    def exited(self, exit_: Exit) -> None: ...


@dataclass(frozen=True)
class Task:
    """A worker's command, and what it is connected to."""

    worker: Worker
    command: list[str]
    environment: dict[str, str]
    # This maps variables to the names of files in a directory that is made for the worker.
    files: dict[str, str]
    # These bytes are its standard input. With None, it reads that of the launcher.
    input: bytes | None
    groups: ProcessGroups
    console: Console
    job: Supervisor
    # This maps "stdout" and "stderr" to files that get a copy. The process closes them.
    copies: dict[str, IO[bytes]] = field(default_factory=dict)

    def label(self, stream: str) -> str:
        return f"[{self.worker.number}]<{stream}>:"
