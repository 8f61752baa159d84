"""Runs a worker on another host, through one ssh connection to an agent."""

import os
import queue
import secrets
import select
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from . import _agent
from ._call import Outcome, read_outcome
from ._hosts import Host
from ._job import TERMINATING_SIGNALS, Exit
from ._process_groups import Child, describe_status, start_thread
from ._task import Task

_HEARTBEAT_INTERVAL = 1.0
_CHUNK_SIZE = 1 << 20
# When its worker has ended or is killed, ssh gets this many seconds to end by itself.
_TIME_TO_CLOSE = 3.0
# By default, sshd starts to drop connections when ten are waiting to log in.
_LOGINS_AT_ONCE = 6


@dataclass
class Ssh:
    """How a job logs in to its hosts. Times are in seconds."""

    port: int | None
    identity_file: str | None
    link_timeout: float  # Each side gives the other up after this long a silence.
    start_timeout: float
    _logins: dict[str, threading.Semaphore] = field(default_factory=dict)

    def command(self, host: Host) -> list[str]:
        options = {
            "BatchMode": "yes",
            "ControlMaster": "no",  # Other ranks must not depend on this rank's connection.
            "ConnectTimeout": round(self.link_timeout),
            "ServerAliveInterval": max(round(self.link_timeout / 4), 1),
            "ServerAliveCountMax": 3,
        }
        command = ["ssh", "-T", *(f"-o{name}={value}" for name, value in options.items())]
        if port := host.port or self.port:
            command.append(f"-p{port}")
        if self.identity_file:
            command.append(f"-i{self.identity_file}")
        return [*command, "--", host.login, _agent.REMOTE_COMMAND]

    def logins(self, host: Host) -> threading.Semaphore:
        return self._logins.setdefault(host.name, threading.Semaphore(_LOGINS_AT_ONCE))


class RemoteProcess:
    """A worker on another host. It is started in the background."""

    def __init__(self, task: Task, host: Host, ssh: Ssh) -> None:
        self._task = task
        self._host = host
        self._ssh = ssh
        self._mark = secrets.token_hex(16)
        self._script = _agent.script(task, self._mark, ssh.link_timeout)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None closes.
        self._may_send_input = threading.Semaphore()
        self._is_cancelled = threading.Event()
        self._has_started = threading.Event()
        self._has_ended = threading.Event()
        self._has_all_errors = False
        self._child: Child | None = None
        self._status: int | None = None
        self._history: list[str] = []
        self._outcome: Outcome | None = None
        start_thread(self._run)

    def send_signal(self, number: signal.Signals) -> None:
        self._requests.put(f"signal {number.name.removeprefix('SIG')}\n".encode())
        if number in [*TERMINATING_SIGNALS, signal.SIGKILL]:
            self._is_cancelled.set()
        if number == signal.SIGKILL:
            start_thread(self._close)

    def ask_to_leave(self) -> None:
        self._requests.put(b"leave\n")

    def _run(self) -> None:
        try:
            problem = self._converse()
        except OSError as error:
            problem = f"ssh cannot be run: {error}"
        self._has_ended.set()
        self._may_send_input.release()
        self._requests.put(None)
        was_reached = self._has_started.is_set() or self._status is not None
        if self._status is not None:
            what = describe_status(self._status)
        else:
            what = f"{'was lost' if was_reached else 'could not be started'} ({problem})"
        status = 255 if self._status is None else self._status
        description = f"on {self._host.name} {what}"
        self._task.job.exited(
            Exit(self._task.worker, status, description, self._history, self._outcome, was_reached)
        )

    def _converse(self) -> str:
        """Runs ssh until it ends, and says how it ended."""
        task = self._task
        with self._ssh.logins(self._host):
            if self._is_cancelled.is_set():
                return "the job is ending"
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            child = self._child = task.groups.start(self._ssh.command(self._host), **pipes)
            start_thread(self._write_requests, child)
            start_thread(self._send_input)
            waiter = start_thread(self._wait, child)
            readers = []
            for source, stream in [(child.stdout, "stdout"), (child.stderr, "stderr")]:
                assert source is not None
                decoder = _agent.Decoder(self._mark, self._handle)
                label, copy = task.label(stream), task.copies.get(stream)
                readers.append(
                    task.console.follow(source, stream, label, copy, decoder, self._has_ended)
                )
            is_in_time = self._await_start(child)
        for thread in [waiter, *readers]:
            thread.join()
        if not is_in_time:
            return f"the login took more than {self._ssh.start_timeout:g} s"
        return f"ssh {describe_status(child.returncode)}"

    def _await_start(self, child: Child) -> bool:
        """Waits until the agent runs or never will. Returns False if that takes too long."""
        deadline = time.monotonic() + self._ssh.start_timeout
        while not self._has_started.wait(0.05) and not self._has_ended.is_set():
            is_late = time.monotonic() > deadline
            if is_late or self._is_cancelled.is_set():
                self._task.groups.send_signal(child, signal.SIGKILL)
                return not is_late
        return True

    def _wait(self, child: Child) -> None:
        self._task.groups.wait(child)
        self._has_ended.set()

    def _handle(self, name: str, value: bytes) -> None:
        match name:
            case "started":
                self._has_started.set()
            case "taken":
                self._may_send_input.release()
            case "status":
                self._task.job.report(self._task.worker, value.decode(errors="replace"))
            case "history":
                self._history.append(value.decode(errors="replace"))
            case "outcome":
                self._outcome = read_outcome(value)
            case "exit":
                self._status = int(value)
            case "end":
                self._has_all_errors = True
        if name in ("exit", "end") and self._status is not None and self._has_all_errors:
            start_thread(self._close)

    def _close(self) -> None:
        """Ends the requests, which makes the agent clean up. Kills ssh if it then does not end."""
        self._requests.put(None)
        if not self._has_ended.wait(_TIME_TO_CLOSE) and self._child is not None:
            self._task.groups.send_signal(self._child, signal.SIGKILL)

    def _write_requests(self, child: Child) -> None:
        assert child.stdin is not None
        request: bytes | None = self._script
        with suppress(OSError), child.stdin as stdin:
            while request is not None:
                stdin.write(request)
                stdin.flush()
                try:
                    request = self._requests.get(timeout=_HEARTBEAT_INTERVAL)
                except queue.Empty:
                    request = b"\n"

    def _send_input(self) -> None:
        """Sends one chunk at a time, so that a worker that does not read delays no request."""
        for chunk in self._input_chunks():
            self._may_send_input.acquire()
            if self._has_ended.is_set():
                return
            self._requests.put(b"input %d\n%s" % (len(chunk), chunk))
        self._requests.put(b"close\n")

    def _input_chunks(self) -> Iterator[bytes]:
        if (data := self._task.input) is not None:
            yield from (data[at : at + _CHUNK_SIZE] for at in range(0, len(data), _CHUNK_SIZE))
            return
        # If the host cannot be reached, the input must remain for the next rank 0.
        while not self._has_started.is_set() and not self._has_ended.wait(0.05):
            pass
        with suppress(OSError):
            while not self._has_ended.is_set():
                if not select.select([0], [], [], _HEARTBEAT_INTERVAL)[0]:
                    continue
                if _is_in_background():
                    self._has_ended.wait(_HEARTBEAT_INTERVAL)
                elif chunk := os.read(0, _CHUNK_SIZE):
                    yield chunk
                else:
                    return


def _is_in_background() -> bool:
    """Returns whether reading the standard input would make the terminal stop this process."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
