"""Runs a worker on this host. It leads a process group, which is killed when the worker ends."""

import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from . import _growth
from ._call import OUTCOME_FILE, read_outcome
from ._job import Exit
from ._process_groups import describe_status, start_thread
from ._task import Task

_STATUS_INTERVAL = 0.1


class LocalProcess:
    """A running worker. The constructor raises OSError if its command cannot be started."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._has_ended = threading.Event()
        self._directory: Path | None = None
        paths = {}
        if task.files:
            assert task.groups.directory is not None
            self._directory = task.groups.directory / str(task.worker.number)
            self._directory.mkdir()
            paths = {name: str(self._directory / file) for name, file in task.files.items()}
        stdin = None if task.input is None else subprocess.DEVNULL
        self._child = task.groups.start(
            task.command,
            env=task.environment | paths,
            stdin=subprocess.PIPE if task.input else stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        start_thread(self._watch)
        if task.input:
            start_thread(self._write_input, task.input)
        if _growth.STATUS_FILE in task.files.values():
            start_thread(self._follow_status, self._directory)
        for source, stream in [(self._child.stdout, "stdout"), (self._child.stderr, "stderr")]:
            assert source is not None
            task.console.follow(source, stream, task.label(stream), task.copies.get(stream))

    def send_signal(self, number: signal.Signals) -> None:
        self._task.groups.send_signal(self._child, number)

    def ask_to_leave(self) -> None:
        assert self._directory is not None
        with suppress(FileNotFoundError):
            _growth.ask_to_leave(self._directory)

    def _write_input(self, data: bytes) -> None:
        assert self._child.stdin is not None
        with suppress(BrokenPipeError), self._child.stdin as stdin:
            stdin.write(data)

    def _follow_status(self, directory: Path) -> None:
        reported = 0
        while not self._has_ended.wait(_STATUS_INTERVAL):
            for line in _growth.status_lines(directory)[reported:]:
                self._task.job.report(self._task.worker, line)
                reported += 1

    def _watch(self) -> None:
        code = self._task.groups.wait(self._child)
        self._has_ended.set()
        history, outcome = [], None
        if self._directory:
            history = _growth.status_lines(self._directory)
            with suppress(OSError):
                outcome = read_outcome((self._directory / OUTCOME_FILE).read_bytes())
            shutil.rmtree(self._directory, ignore_errors=True)
        description = f"(process {self._child.pid}) {describe_status(code)}"
        status = code if code >= 0 else 128 - code
        self._task.job.exited(Exit(self._task.worker, status, description, history, outcome))
