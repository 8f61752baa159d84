"""Packs the last commit for the newcomers, and unpacks it there."""

import numpy as np

from ..._errors import MismatchError
from ..outline import find_misfit
from . import pickling
from .pickling import Bytes
from .state import ObjectState, State

_ALIGNMENT = 16


def portable(state: State) -> ObjectState | None:
    """Returns the state itself if hvcore can move its commits, and otherwise None."""
    return state if isinstance(state, ObjectState) and state._is_portable() else None


def pack(state: State) -> Bytes:
    """Returns the outline of the state and, if it is portable, one copy of its last commit."""
    known = portable(state)
    commit = None if known is None else (state._commit_number, known._export_commit())
    parts = pickling.dumps((state._outline(), commit))
    sizes = np.array([len(parts), *(part.size for part in parts)], np.int64).view(np.uint8)
    padding = np.zeros(_ALIGNMENT, np.uint8)
    return np.concatenate(
        [each for part in [sizes, *parts] for each in (part, padding[: -part.size % _ALIGNMENT])]
    )


def unpack(packed: Bytes, state: State) -> bool:
    """Makes the state go on from the commit in `packed`. Returns false if that holds none."""
    count = int(packed[:8].view(np.int64)[0])
    sizes = packed[8 : 8 * (1 + count)].view(np.int64).tolist()
    parts, start = [], 0
    for size in [8 * (1 + count), *sizes]:
        parts.append(packed[start : start + size])
        start += size + -size % _ALIGNMENT
    outline, commit = pickling.loads(parts[1:])
    # The job has compared its outline at the start, and may have changed its state since.
    if misfit := find_misfit(state._outline(), outline, "on this newcomer", "in the job"):
        raise MismatchError(misfit)
    known = portable(state)
    if known is None or commit is None:
        return False
    known._resume(*commit)
    return True
