"""Lets the programs of `run_growing_job` choose the step at which newcomers arrive."""

import os
import time
from pathlib import Path

NAME = os.environ["NAME"]


def _await(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def await_turn():
    """Holds a newcomer back until the job calls `let_in`."""
    if "HVCORE_JOB_HOSTS" in os.environ:
        _await(Path(f"{NAME}.gate").exists)


def let_in(names):
    """Returns when the newcomers wait for their admission, or have been refused."""
    for name in names:
        Path(f"{name}.gate").touch()
    _await(lambda: all(map(_has_asked, names)))


def _has_asked(name):
    return Path(f"{name}.events").read_text() or Path(f"{name}.status").exists()
