"""Forwards the ranks' output line by line, with a label that names the rank."""

import os
import select
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

_LONGEST_LINE = 1 << 16
_MOST_IN_A_PIPE = 1 << 20
_PARTIAL_LINE_MS = 200  # An unfinished line, such as a prompt, is shown after this long a pause.


class Console:
    """hvrun's standard output and error, which the threads that read the ranks' output share."""

    def __init__(self, timestamps: bool) -> None:
        self._timestamps = timestamps
        self._lock = threading.Lock()
        # Maps each descriptor whose last line is unfinished to the label of that line.
        self._open_lines: dict[int, str] = {}
        self.is_over = False

    def show(self, descriptor: int, label: str, lines: list[bytes]) -> None:
        """Writes lines, each with `label` before it.

        Errors are ignored, so that a reader that has exited, such as `head`, does not end the job.
        """
        prefix = f"{time.ctime() if self._timestamps else ''}{label}".encode()
        with self._lock, suppress(OSError):
            unfinished = self._open_lines.pop(descriptor, None)
            start = b"" if unfinished == label else b"\n" + prefix if unfinished else prefix
            data = start + prefix.join(lines)
            if not _is_whole(lines[-1]):
                self._open_lines[descriptor] = label
            while data:
                data = data[os.write(descriptor, data) :]

    def forward(
        self, source: IO[bytes], descriptor: int, label: str, copy: IO[bytes] | None
    ) -> None:
        """Shows all that comes from `source`, and writes it to `copy` too.

        It returns when `source` ends, or when the job has ended and the pipe is drained. The pipe
        may never end, because a process that has left the rank's group may still hold it open.
        """
        poller = select.poll()
        poller.register(source, select.POLLIN)
        rest = b""
        read_since_over = 0
        while read_since_over <= _MOST_IN_A_PIPE:
            was_over = self.is_over
            is_ready = bool(poller.poll(_PARTIAL_LINE_MS))
            chunk = os.read(source.fileno(), _LONGEST_LINE) if is_ready else b""
            if not chunk and (is_ready or was_over):
                break
            read_since_over += len(chunk) if was_over else 0
            if copy is not None:
                with suppress(OSError):  # A full disk must not stop the rank at its next print.
                    copy.write(chunk)
            lines = (rest + chunk).splitlines(keepends=True)
            holds_back = chunk and not _is_whole(lines[-1]) and len(lines[-1]) < _LONGEST_LINE
            rest = lines.pop() if holds_back else b""
            if lines:
                self.show(descriptor, label, lines)
        if rest or self._open_lines.get(descriptor) == label:
            self.show(descriptor, label, [rest + b"\n"])


def _is_whole(line: bytes) -> bool:
    """Returns whether a line has ended. A carriage return counts, so that progress bars move."""
    return line.endswith((b"\n", b"\r"))


def open_copy(files: ExitStack, directory: Path, rank: int, size: int, name: str) -> IO[bytes]:
    """Opens the file under `directory` that keeps a copy of one rank's stdout or stderr."""
    folder = directory / f"rank.{rank:0{len(str(size - 1))}}"
    folder.mkdir(parents=True, exist_ok=True)
    return files.enter_context((folder / name).open("wb", buffering=0))
