"""One attempt of one of Spark's tasks, as the driver sees it."""

import dataclasses
import signal
from collections.abc import Callable

from .._cluster.variables import Location
from ..run._decision import Worker
from ..run._job import Exit
from ..run._output import Console
from ._link import Link


class Attempt:
    """An attempt that has connected. It waits until it is given a rank, and runs only that one."""

    def __init__(self, name: str, link: Link, partition: int, location: Location) -> None:
        self.name = name
        self.partition = partition
        self.location = location
        self.worker: Worker | None = None
        self.exit: Exit | None = None  # This is set if the task has reported the end of its rank.
        self._link = link
        self._history: list[str] = []

    def start(self, worker: Worker, variables: dict[str, str]) -> None:
        self.worker = worker
        self._link.send(worker, variables)

    def send_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGKILL:  # This also ends the wait for a task that does not answer.
            self._link.end()
        else:
            self._link.send(number)

    def ask_to_leave(self) -> None:
        self._link.send(None)

    def follow(self, console: Console, report: Callable[[Worker, str], None]) -> None:
        """Passes on the rank's output and reports, until it or the connection ends."""
        for kind, *values in self._link:
            assert self.worker is not None
            if kind == "output":
                console.show(*values)
            elif kind == "status":
                self._history.append(values[0])
                report(self.worker, values[0])
            else:
                self.exit = values[0]
                return

    def describe_exit(self, worker: Worker) -> Exit:
        exit_ = self.exit or Exit(worker, 255, "was lost with its task", self._history)
        description = f"on {self.location.address} {exit_.description}"
        return dataclasses.replace(exit_, description=description)
