"""Passes the rows of a partition from a task to its rank, through a file."""

import itertools
import os
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cloudpickle

ROWS_VARIABLE = "HVRUN_SPARK_ROWS"
_ROWS_IN_A_BATCH = 1000


def write_rows(rows: Iterable[Any], path: Path) -> None:
    """Writes batches of rows, so that the task never holds them all. The last batch is empty."""
    remaining = iter(rows)
    with path.open("wb") as file:
        while batch := list(itertools.islice(remaining, _ROWS_IN_A_BATCH)):
            cloudpickle.dump(batch, file)
        pickle.dump([], file)


def call_with_rows(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs in the rank, and calls `function` with the list of its rows before `args`."""
    rows = []
    with Path(os.environ.pop(ROWS_VARIABLE)).open("rb") as file:
        while batch := pickle.load(file):
            rows += batch
    return function(rows, *args, **kwargs)
