"""Keeps the commits of a state in the core's commit files, which docs/elastic.md describes.

A file has the entries `python.outline`, which is JSON, and `python.0`, `python.1` and so on, which
are the parts of a pickle.
"""

import json
import operator
import os
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from ... import _core
from ..._errors import UsageError
from ..outline import Outline, find_misfit
from . import pickling

_OUTLINE = "python.outline"


class CommitFiles:
    """The directory of one state. Every failure of the file system raises `ResourceError`."""

    def __init__(
        self, directory: str | os.PathLike[str], interval: timedelta | float, keep: int
    ) -> None:
        self._interval = interval.total_seconds() if isinstance(interval, timedelta) else interval
        if not os.fspath(directory):
            raise UsageError("the directory for commits has an empty name")
        if not self._interval >= 0:
            raise UsageError(f"disk_interval is {interval!r}; expected 0 or more seconds")
        if operator.index(keep) < 1:
            raise UsageError(f"keep_on_disk is {keep}; expected at least 1")
        self._directory = Path(directory).absolute()
        self._keep = keep
        self._on_disk = 0  # The number of the last commit that this rank has read or written.
        self._written_at: float | None = None

    def is_due(self) -> bool:
        """Returns whether the interval has passed since the last write."""
        return self._written_at is None or time.monotonic() - self._written_at >= self._interval

    def write(self, number: int, outline: Outline, contents: Callable[[], Any]) -> None:
        """Writes commit `number`, unless it is the last one that was read or written."""
        if number == self._on_disk:
            return
        entries = {f"python.{n}": part for n, part in enumerate(pickling.dumps(contents()))}
        entries[_OUTLINE] = np.frombuffer(json.dumps(outline).encode(), np.uint8)
        _core.write_commit(self._directory, number, entries, self._keep)
        self._on_disk, self._written_at = number, time.monotonic()

    def read(self, outline: Outline) -> tuple[int, Any] | None:
        """Returns the number and the contents of the newest commit, if there is one.

        It raises `UsageError` if that commit does not have the `outline`.
        """
        found = _core.read_commit(self._directory)
        if found is None:
            return None
        number, entries = found
        source = f"commit {number} in {str(self._directory)!r}"
        stored_outline = entries.pop(_OUTLINE.encode(), None)
        if stored_outline is None:
            raise UsageError(f"{source} was not written by a Python program")
        stored = json.loads(stored_outline.tobytes())
        if misfit := find_misfit(outline, stored, "in this program", f"in {source}"):
            raise UsageError(f"{misfit}; move the commits away to start afresh")
        try:
            contents = pickling.loads([entries[b"python.%d" % n] for n in range(len(entries))])
        except Exception as error:
            raise UsageError(f"cannot unpickle {source}: {error!r}") from error
        self._on_disk = number
        return number, contents
