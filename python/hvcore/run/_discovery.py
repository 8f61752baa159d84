"""Runs a host discovery script again and again."""

import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ._hosts import Host, parse_discovered
from ._process_groups import ProcessGroups, describe_status, start_thread

_INTERVAL = 1.0
_TIME_LIMIT = 60.0
_LONGEST_OUTPUT = 1 << 20
_LONGEST_QUOTE = 1000


class DiscoveryError(Exception):
    """The script failed, or printed something other than hosts."""


class Discovery:
    """A shell command that prints the hosts that there are now."""

    def __init__(self, script: str, default_slots: int, groups: ProcessGroups) -> None:
        is_file = False
        with suppress(OSError):  # A long command is too long for a file's name.
            is_file = Path(script).is_file() and ("/" in script or not shutil.which(script))
        self._command = shlex.quote(str(Path(script).absolute())) if is_file else script
        self._default_slots = default_slots
        self._groups = groups
        self._is_closed = threading.Event()

    def find_hosts(self) -> list[Host]:
        """Runs the script once. Raises DiscoveryError."""
        try:
            output = self._run().decode("utf-8-sig", errors="backslashreplace")
            return parse_discovered(output, self._default_slots)
        except ValueError as error:
            raise DiscoveryError(f"in the host discovery script's output, {error}") from None
        except OSError as error:
            raise DiscoveryError(f"the host discovery script cannot be run: {error}") from None

    def follow(self, found: Callable[[list[Host]], None], say: Callable[[str], None]) -> None:
        """Runs the script in the background until close(). A problem that lasts is said once."""
        start_thread(self._follow, found, say)

    def close(self) -> None:
        self._is_closed.set()

    def _follow(self, found: Callable[[list[Host]], None], say: Callable[[str], None]) -> None:
        problem = None
        while not self._is_closed.wait(_INTERVAL):
            try:
                found(self.find_hosts())
                problem = None
            except DiscoveryError as error:
                if str(error) != problem and not self._is_closed.is_set():
                    say(f"{error}; the hosts stay as they were")
                problem = str(error)

    def _run(self) -> bytes:
        with tempfile.TemporaryFile() as errors:
            child = self._groups.start(
                ["/bin/sh", "-c", self._command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
            assert child.stdout is not None
            # This kills the script's background jobs when it exits, so they do not hold the pipe.
            waiter = start_thread(self._groups.wait, child)
            output: list[bytes] = []
            reader = start_thread(lambda: output.append(_read_and_close(child)))
            waiter.join(_TIME_LIMIT)
            reader.join(0 if waiter.is_alive() else _TIME_LIMIT)
            if waiter.is_alive() or not output:
                self._groups.send_signal(child, signal.SIGKILL)
                raise DiscoveryError(f"the host discovery script took over {_TIME_LIMIT:g} s")
            if len(output[0]) > _LONGEST_OUTPUT:
                raise DiscoveryError("the host discovery script printed more than 1 MiB")
            if child.returncode != 0:
                errors.seek(0)
                said = errors.read(_LONGEST_QUOTE).decode(errors="replace").strip()
                failure = f"the host discovery script {describe_status(child.returncode)}"
                raise DiscoveryError(f"{failure}: {said}" if said else failure)
            return output[0]


def _read_and_close(child: subprocess.Popen[bytes]) -> bytes:
    assert child.stdout is not None
    with child.stdout as stdout:
        return stdout.read(_LONGEST_OUTPUT + 1)
