"""Forwards the ranks' output line by line, with a label that names the rank."""

import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO

from ._process_groups import start_thread

_LONGEST_LINE = 1 << 16
_MOST_IN_A_PIPE = 1 << 20
_PARTIAL_LINE_MS = 200  # An unfinished line, such as a prompt, is shown after this long a pause.


def write_to_descriptor(stream: str, data: bytes) -> None:
    while data:
        data = data[os.write(1 if stream == "stdout" else 2, data) :]


def text_writer(stdout: IO[str], stderr: IO[str]) -> Callable[[str, bytes], None]:
    """Returns a `write` for a Console that leads to text streams, such as those of a notebook."""

    def write(stream: str, data: bytes) -> None:
        target = stdout if stream == "stdout" else stderr
        encoding = getattr(target, "encoding", None) or "utf-8"
        target.write(data.decode(errors="replace").encode(encoding, "replace").decode(encoding))
        target.flush()

    return write


class Console:
    """The streams "stdout" and "stderr", which the threads that read the ranks' output share."""

    def __init__(
        self, timestamps: bool, write: Callable[[str, bytes], None] = write_to_descriptor
    ) -> None:
        self._timestamps = timestamps
        self._write = write
        self._lock = threading.Lock()
        # Maps each stream whose last line is unfinished to the label of that line.
        self._open_lines: dict[str, str] = {}
        self._readers: set[threading.Thread] = set()
        self._is_over = threading.Event()

    def say(self, message: str) -> None:
        self.show("stderr", "hvrun: ", [f"{message}\n".encode(errors="replace")])

    def show(self, stream: str, label: str, lines: list[bytes]) -> None:
        """Writes lines, each with `label` before it.

        Errors are ignored, so that a reader that has exited, such as `head`, does not end the job.
        """
        prefix = f"{time.ctime() if self._timestamps else ''}{label}".encode()
        with self._lock, suppress(OSError, ValueError):
            unfinished = self._open_lines.pop(stream, None)
            start = b"" if unfinished == label else b"\n" + prefix if unfinished else prefix
            if not _is_whole(lines[-1]):
                self._open_lines[stream] = label
            self._write(stream, start + prefix.join(lines))

    def follow(
        self,
        source: IO[bytes],
        stream: str,
        label: str,
        copy: IO[bytes] | None,
        decode: Callable[[bytes], bytes] = bytes,
        has_ended: threading.Event | None = None,
    ) -> threading.Thread:
        """Starts a thread that shows all that comes from `source`, and writes it to `copy` too.

        The thread closes both when `source` ends, or when the pipe is drained after `has_ended` or
        finish(). The pipe may never end, because a process that has left the rank's group may still
        hold it open.
        """

        def read() -> None:
            with source, copy or nullcontext():
                self._forward(source, stream, label, copy, decode, has_ended or self._is_over)
            self._readers.discard(threading.current_thread())

        reader = start_thread(read)
        self._readers.add(reader)
        return reader

    def finish(self) -> None:
        """Waits for the output of ranks that have ended."""
        self._is_over.set()
        for reader in self._readers.copy():
            reader.join()

    def _forward(
        self,
        source: IO[bytes],
        stream: str,
        label: str,
        copy: IO[bytes] | None,
        decode: Callable[[bytes], bytes],
        has_ended: threading.Event,
    ) -> None:
        poller = select.poll()
        poller.register(source, select.POLLIN)
        rest = b""
        read_since_over = 0
        while read_since_over <= _MOST_IN_A_PIPE:
            was_over = has_ended.is_set()
            is_ready = bool(poller.poll(_PARTIAL_LINE_MS))
            chunk = os.read(source.fileno(), _LONGEST_LINE) if is_ready else b""
            if not chunk and (is_ready or was_over):
                break
            read_since_over += len(chunk) if was_over else 0
            output = decode(chunk)
            if copy is not None:
                with suppress(OSError):  # A full disk must not stop the rank at its next print.
                    copy.write(output)
            lines = (rest + output).splitlines(keepends=True)
            is_short = bool(lines) and len(lines[-1]) < _LONGEST_LINE
            rest = lines.pop() if is_ready and is_short and not _is_whole(lines[-1]) else b""
            if lines:
                self.show(stream, label, lines)
        if rest or self._open_lines.get(stream) == label:
            self.show(stream, label, [rest + b"\n"])


def _is_whole(line: bytes) -> bool:
    """Returns whether a line has ended. A carriage return counts, so that progress bars move."""
    return line.endswith((b"\n", b"\r"))


def open_copy(directory: Path, rank: int, size: int, name: str) -> IO[bytes]:
    """Opens the file under `directory` that keeps a copy of one rank's stdout or stderr."""
    folder = directory / f"rank.{rank:0{len(str(size - 1))}}"
    folder.mkdir(parents=True, exist_ok=True)
    return (folder / name).open("wb", buffering=0)
