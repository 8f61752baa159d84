"""Starts processes on this host that, with their children, never outlive the launcher."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# The guard is a shell that reads lists of process groups, and kills those in the last list when its
# input ends. So they end even if the launcher is killed. It then removes its arguments.
_GUARD = """
while read -r line && [ "$line" != end ]; do groups=$line; done
[ -z "$groups" ] || kill -s KILL -- $groups
[ $# = 0 ] || rm -rf -- "$@"
"""

Child = subprocess.Popen[bytes]


def start_thread(target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def describe_status(status: int) -> str:
    """Describes the `returncode` of a child."""
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class ProcessGroups:
    """Children that each lead a process group. Any thread may use this.

    close(), or the death of this process, kills them all and removes `directory`.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory
        self._lock = threading.Lock()
        self._children: set[Child] = set()
        self._is_closed = False
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "hvrun", *([directory] if directory else [])],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def start(self, command: list[str], **options: Any) -> Child:
        """Starts a child with the options of Popen. Some thread must then call wait()."""
        with self._lock:
            if self._is_closed:
                raise ChildProcessError("the job has ended")
            child = subprocess.Popen(command, start_new_session=True, **options)
            self._children.add(child)
            self._list_groups()
        return child

    def send_signal(self, child: Child, number: signal.Signals) -> None:
        """Signals a child's group, unless it has ended."""
        with self._lock, suppress(ProcessLookupError):
            if child in self._children:
                os.killpg(child.pid, number)

    def wait(self, child: Child) -> int:
        """Waits for a child, kills the rest of its group, and returns its `returncode`."""
        # WNOWAIT keeps the process id from being reused until the group has been killed.
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        self.send_signal(child, signal.SIGKILL)
        with self._lock:
            self._children.remove(child)
            self._list_groups()
        return child.wait()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            # A fork of this process may hold the pipe open, so closing it is not enough.
            self._guard.communicate(b"end\n")

    def _list_groups(self) -> None:
        assert self._guard.stdin is not None
        groups = " ".join(f"-{each.pid}" for each in self._children)
        if not self._is_closed:
            with suppress(OSError):
                self._guard.stdin.write(f"{groups}\n".encode())
