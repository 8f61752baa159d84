"""Ranks on this host. Each leads a process group, which ends with it."""

import argparse
import os
import queue
import secrets
import shlex
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from . import _output

_ENDING = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT]
_PASSED_ON = [signal.SIGUSR1, signal.SIGUSR2]
_MOMENT = 2.0  # Seconds for the others to see a failure, and say so in their own words.
_GRACE = 5.0  # Seconds between a signal and SIGKILL.

# Kills the groups that it is told of when its input ends, even if hvrun was killed.
_GUARD = 'while read -r line; do groups=$line; done; [ -z "$groups" ] || kill -s KILL -- $groups'


def _describe(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class _Job:
    def __init__(self, options: argparse.Namespace, cleanup: ExitStack) -> None:
        self._options = options
        self._cleanup = cleanup
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._readers: list[threading.Thread] = []
        self._events: queue.SimpleQueue[int | signal.Signals] = queue.SimpleQueue()
        self._plan: list[tuple[float, signal.Signals]] = []  # When to send what.
        self._console = _output.Console(options.prefix_output_with_timestamp)
        self._is_stopping = False  # hvrun has sent a signal that ends ranks.
        self._losses = 0
        self._status = 0
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._guard = cleanup.enter_context(guard)
        for number in _ENDING + _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As nohup leaves SIGHUP.
                signal.signal(number, lambda got, _: self._events.put(signal.Signals(got)))

    def say(self, message: str) -> None:
        self._console.show(2, "hvrun: ", [f"{message}\n".encode(errors="replace")])

    def start(self, rank: int, environment: dict[str, str]) -> None:
        options = self._options
        process = self._running[rank] = subprocess.Popen(
            options.command,
            env={**environment, "HVCORE_RANK": str(rank)},
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._tell_guard()
        for source, descriptor, name in [
            (process.stdout, 1, "stdout"),
            (process.stderr, 2, "stderr"),
        ]:
            copy = options.output_filename and _output.open_copy(
                self._cleanup, options.output_filename, rank, options.num_proc, name
            )
            label = f"[{rank}]<{name}>:"
            self._readers.append(_thread(self._console.forward, source, descriptor, label, copy))
        _thread(self._watch, rank, process.pid)

    def wait(self) -> int:
        reports = []
        while self._running:
            try:
                left = max(self._plan[0][0] - time.monotonic(), 0) if self._plan else None
                event = self._events.get(timeout=left)
            except queue.Empty:
                self._signal_all(self._plan.pop(0)[1])
                continue
            if isinstance(event, signal.Signals):
                self._pass_on(event)
            elif report := self._reap(event):
                reports.append(report)
        self._console.is_over = True
        for number in _ENDING:
            signal.signal(number, signal.SIG_DFL)  # Only a slow reader is left to wait for.
        for reader in self._readers:
            reader.join()
        for report in reports:
            self.say(report)
        return self._status

    def _watch(self, rank: int, pid: int) -> None:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # Its number stays taken until _reap().
        self._events.put(rank)

    def _tell_guard(self) -> None:
        assert self._guard.stdin is not None
        groups = " ".join(f"-{each.pid}" for each in self._running.values())
        with suppress(OSError):
            self._guard.stdin.write(f"{groups}\n".encode())

    def _signal_all(self, number: signal.Signals) -> None:
        self._is_stopping = self._is_stopping or number not in _PASSED_ON
        for process in self._running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def _pass_on(self, number: signal.Signals) -> None:
        self._signal_all(number)
        if number in _ENDING and not self._status:
            self._status = 128 + number
        elif number in _ENDING:  # A second one is not to be ignored.
            self._plan = [(time.monotonic(), signal.SIGKILL)]

    def _reap(self, rank: int) -> str | None:
        """Returns what to report at the end, below the ranks' own last words."""
        process = self._running.pop(rank)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self._tell_guard()
        status = process.wait()
        if status == 0 or self._is_stopping:
            return None
        what = f"rank {rank} (process {process.pid}) {_describe(status)}"
        if self._status:  # The rank at fault may be slower to exit than one that it has failed.
            return f"{what} as well"
        self._losses += 1
        if self._options.num_proc - self._losses >= (
            self._options.min_np or self._options.num_proc
        ):
            self.say(f"{what}; the others go on")
            return None
        self._status = status if status > 0 else 128 - status
        now = time.monotonic()
        self._plan = [(now + _MOMENT, signal.SIGTERM), (now + _MOMENT + _GRACE, signal.SIGKILL)]
        return f"{what}, which ended the job"


def _thread(target: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def run(options: argparse.Namespace, variables: dict[str, str]) -> int:
    """Returns the status of the first rank to fail, or 0."""
    job_name = f"hvrun-{secrets.token_hex(8)}"
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, **variables}
    environment.update(HVCORE_SIZE=str(options.num_proc), HVCORE_JOB=job_name)
    with ExitStack() as cleanup:
        job = _Job(options, cleanup)
        if options.verbose:
            job.say(f"starting {options.num_proc} ranks of: {shlex.join(options.command)}")
        for rank in range(options.num_proc):
            job.start(rank, environment)
        return job.wait()
