"""Runs in a task of Spark. It starts one rank when the driver says so, and reports on it.

The rank is a process of its own, because Spark reuses its Python processes for other tasks.
"""

import itertools
import json
import queue
import signal
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark import TaskContext

from .._cluster.variables import locate
from ..run import _growth
from ..run._call import OUTCOME_FILE, OUTCOME_VARIABLE, RankError
from ..run._decision import Worker
from ..run._environment import job_environment
from ..run._job import Exit
from ..run._local import LocalProcess
from ..run._output import Console
from ..run._process_groups import ProcessGroups, start_thread
from ..run._rank import command_and_input
from ..run._task import Task
from ._link import Link
from ._rows import ROWS_VARIABLE, write_rows
from .task import _GPUS_VARIABLE

_CONNECT_TIMEOUT = 60.0


@dataclass(frozen=True)
class Agent:
    """The function that Spark calls with the index and the rows of each partition."""

    driver: tuple[str, int]
    key: bytes
    call: bytes
    executable: str | None
    passes_rows: bool
    is_elastic: bool

    def __call__(self, partition: int, rows: Iterable[Any]) -> Iterator[None]:
        directory = Path(tempfile.mkdtemp(prefix="hvrun."))
        own = {"PYTHONUNBUFFERED": "1", _GPUS_VARIABLE: json.dumps(_own_gpus())}
        with closing(ProcessGroups(directory)) as groups:
            if self.passes_rows:
                write_rows(rows, directory / "rows")
                own[ROWS_VARIABLE] = str(directory / "rows")
            with closing(self._connect()) as link:
                link.send(partition, locate(link.own_address, link.own_address, gpus=[]))
                # The link ends without an order if the job has no use for this task.
                for worker, variables in itertools.islice(link, 1):
                    exit_ = self._run_rank(link, groups, worker, own | variables)
                    if self.is_elastic and exit_.status != 0:
                        raise RankError(f"{exit_}; a new attempt at this task can replace it")
        return iter(())

    def _connect(self) -> Link:
        try:
            link = Link(socket.create_connection(self.driver, _CONNECT_TIMEOUT))
        except OSError as error:
            raise ConnectionError(f"cannot reach the driver at {self.driver}: {error}") from None
        if not link.authenticate(self.key, is_driver=False):
            link.close()
            raise ConnectionError(f"what listens at {self.driver} is not this job's driver")
        return link

    def _run_rank(
        self, link: Link, groups: ProcessGroups, worker: Worker, variables: dict[str, str]
    ) -> Exit:
        command, input_ = command_and_input(self.call, self.executable)
        relay = _Relay(link)
        task = Task(
            worker=worker,
            command=command,
            environment=job_environment(variables["MASTER_ADDR"], variables),
            files={OUTCOME_VARIABLE: OUTCOME_FILE} | (_growth.FILES if self.is_elastic else {}),
            input=input_,
            groups=groups,
            console=relay,
            job=relay,
        )
        try:
            process = LocalProcess(task)
        except OSError as error:
            link.send("exit", exit_ := Exit(worker, 127, f"could not be started ({error})"))
            return exit_
        server = start_thread(_serve_requests, link, process)
        exit_ = relay.exits.get()
        relay.finish()
        link.send("exit", exit_)
        server.join()  # The driver ends the link once it has read everything.
        return exit_


class _Relay(Console):
    """Sends the driver what a rank would give to the console and to the job of hvrun."""

    def __init__(self, link: Link) -> None:
        super().__init__(timestamps=False)
        self._link = link
        self.exits: queue.SimpleQueue[Exit] = queue.SimpleQueue()

    def show(self, stream: str, label: str, lines: list[bytes]) -> None:
        self._link.send("output", stream, label, lines)

    def report(self, worker: Worker, line: str) -> None:
        self._link.send("status", line)

    def exited(self, exit_: Exit) -> None:
        self.exits.put(exit_)


def _serve_requests(link: Link, process: LocalProcess) -> None:
    """A request is a signal, or None to ask the rank to leave. Without a driver, the rank ends."""
    for (number,) in link:
        if number is None:
            process.ask_to_leave()
        else:
            process.send_signal(number)
    process.send_signal(signal.SIGKILL)


def _own_gpus() -> list[str]:
    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    return list(gpus.addresses) if gpus else []
