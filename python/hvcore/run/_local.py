"""Starts and supervises ranks on this host.

Each rank leads a process group of its own, which is killed when the rank ends.
"""

import argparse
import os
import queue
import shlex
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from . import _output
from ._environment import job_environment, new_job_name, rank_variables
from ._layout import lay_out

_TERMINATING = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT]
_FORWARDED = [signal.SIGUSR1, signal.SIGUSR2]

# After a rank has failed, the others get this many seconds to report their own errors.
_TIME_TO_REPORT = 2.0
# They then get SIGTERM, and this many seconds later SIGKILL.
_TIME_TO_EXIT = 5.0

# The guard is a shell that reads lists of process groups from hvrun, and kills those in the last
# list when its input ends. So the ranks end even if hvrun itself is killed.
_GUARD = 'while read -r line; do groups=$line; done; [ -z "$groups" ] || kill -s KILL -- $groups'


def _describe(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class _Job:
    """The running ranks. One loop takes their exits and hvrun's signals from a queue."""

    def __init__(self, options: argparse.Namespace, cleanup: ExitStack) -> None:
        self._options = options
        self._cleanup = cleanup
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._readers: list[threading.Thread] = []
        self._events: queue.SimpleQueue[int | signal.Signals] = queue.SimpleQueue()
        # These are the signals that will be sent to all ranks, each with its time, earliest first.
        self._scheduled_signals: list[tuple[float, signal.Signals]] = []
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
        for number in _TERMINATING + _FORWARDED:
            # An ignored signal stays ignored, such as SIGHUP under nohup.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda got, _: self._events.put(signal.Signals(got)))

    def say(self, message: str) -> None:
        self._console.show(2, "hvrun: ", [f"{message}\n".encode(errors="replace")])

    def start(self, rank: int, environment: dict[str, str]) -> None:
        options = self._options
        process = self._running[rank] = subprocess.Popen(
            options.command,
            env=environment | rank_variables(lay_out(["localhost"] * options.num_proc)[rank]),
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
        """Waits for all ranks and their output, and returns the job's status."""
        reports = []
        while self._running:
            try:
                event = self._events.get(timeout=self._time_to_next_signal())
            except queue.Empty:
                self._signal_all(self._scheduled_signals.pop(0)[1])
                continue
            if isinstance(event, signal.Signals):
                self._forward(event)
            elif report := self._reap(event):
                reports.append(report)
        self._console.is_over = True
        # Only the output is left, and a signal may end hvrun while that waits for a slow reader.
        for number in _TERMINATING:
            signal.signal(number, signal.SIG_DFL)
        for reader in self._readers:
            reader.join()
        for report in reports:
            self.say(report)
        return self._status

    def _time_to_next_signal(self) -> float | None:
        if not self._scheduled_signals:
            return None
        return max(self._scheduled_signals[0][0] - time.monotonic(), 0)

    def _watch(self, rank: int, pid: int) -> None:
        # WNOWAIT keeps the process id from being reused until _reap() has killed its group.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._events.put(rank)

    def _tell_guard(self) -> None:
        assert self._guard.stdin is not None
        groups = " ".join(f"-{each.pid}" for each in self._running.values())
        with suppress(OSError):
            self._guard.stdin.write(f"{groups}\n".encode())

    def _signal_all(self, number: signal.Signals) -> None:
        self._is_stopping = self._is_stopping or number not in _FORWARDED
        for process in self._running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def _forward(self, number: signal.Signals) -> None:
        self._signal_all(number)
        if number in _TERMINATING and not self._status:
            self._status = 128 + number
        elif number in _TERMINATING:  # The job is already ending, so kill it at once.
            self._scheduled_signals = [(time.monotonic(), signal.SIGKILL)]

    def _reap(self, rank: int) -> str | None:
        """Handles the exit of a rank, and ends the job if too few ranks are left.

        It returns a message about the exit, if there is one, to be shown after all ranks' output.
        """
        process = self._running.pop(rank)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self._tell_guard()
        status = process.wait()
        if status == 0 or self._is_stopping:
            return None
        what = f"rank {rank} (process {process.pid}) {_describe(status)}"
        # Later failures are reported too, since the rank at fault may not be the first to exit.
        if self._status:
            return f"{what} as well"
        self._losses += 1
        if self._options.num_proc - self._losses >= (
            self._options.min_np or self._options.num_proc
        ):
            self.say(f"{what}; the others go on")
            return None
        self._status = status if status > 0 else 128 - status
        now = time.monotonic()
        self._scheduled_signals = [
            (now + _TIME_TO_REPORT, signal.SIGTERM),
            (now + _TIME_TO_REPORT + _TIME_TO_EXIT, signal.SIGKILL),
        ]
        return f"{what}, which ended the job"


def _thread(target: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def run(options: argparse.Namespace, variables: dict[str, str]) -> int:
    """Runs the job. Returns 0, or the status of the failure or signal that ended it."""
    environment = job_environment("127.0.0.1", variables | {"HVCORE_JOB": new_job_name()})
    environment.setdefault("PYTHONUNBUFFERED", "1")
    with ExitStack() as cleanup:
        job = _Job(options, cleanup)
        if options.verbose:
            job.say(f"starting {options.num_proc} ranks of: {shlex.join(options.command)}")
        for rank in range(options.num_proc):
            job.start(rank, environment)
        return job.wait()
