"""The ranks' output, line by line."""

import os
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

_console = threading.Lock()
_LONGEST_LINE = 1 << 16


def write(descriptor: int, data: bytes) -> None:
    """A reader that has gone, such as `head`, does not end the job."""
    with _console, suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def forward(
    source: IO[bytes], descriptor: int, label: str, timestamps: bool, copy: IO[bytes] | None
) -> None:
    """Until `source` ends. A carriage return ends a line too, so that progress bars move."""

    def show(lines: list[bytes]) -> None:
        prefix = f"{time.ctime() if timestamps else ''}{label}:".encode()
        write(descriptor, b"".join(prefix + line for line in lines))

    rest = b""
    while chunk := os.read(source.fileno(), _LONGEST_LINE):
        if copy is not None:
            with suppress(OSError):  # A full disk must not stop the rank at its next print.
                copy.write(chunk)
        lines = (rest + chunk).splitlines(keepends=True)
        rest = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
        if len(rest) >= _LONGEST_LINE:
            lines.append(rest + b"\n")
            rest = b""
        show(lines)
    show([rest + b"\n"] if rest else [])


def open_copy(files: ExitStack, directory: Path, rank: int, size: int, name: str) -> IO[bytes]:
    folder = directory / f"rank.{rank:0{len(str(size - 1))}}"
    folder.mkdir(parents=True, exist_ok=True)
    return files.enter_context((folder / name).open("wb", buffering=0))
