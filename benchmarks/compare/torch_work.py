"""Describes what torch_backend.py measures."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist


class Trial(NamedTuple):
    """A work on one group. Its calls are numbered, and each number has different inputs."""

    prepare: Callable[[int], None]  # Writes the inputs.
    run: Callable[[], object]  # Only this is timed.
    check: Callable[[int], None]  # Raises an exception if the result is wrong.


class Work(NamedTuple):
    name: str
    size: str  # This is a number of bytes, or words.
    calls_per_turn: int
    trial_on: Callable[[dist.ProcessGroup], Trial]
    tokens: int = 0  # The number of tokens that a call generates.
