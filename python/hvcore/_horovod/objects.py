"""Collectives on Python objects, which are pickled for the transfer."""

from typing import Any

import cloudpickle

from .ops import call_name
from .world import ProcessSet, global_process_set


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the `obj` of the rank whose global rank is `root_rank`."""
    comm, root = process_set.communicator(), process_set.place_of(root_rank)
    own = cloudpickle.dumps(obj) if comm.rank == root else b""
    data = comm.broadcast_bytes(own, root=root, name=call_name("broadcast_object", name))
    return obj if comm.rank == root else cloudpickle.loads(data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns a list of every rank's `obj`, in rank order."""
    comm = process_set.communicator()
    gathered = comm.allgather_bytes(
        cloudpickle.dumps(obj), name=call_name("allgather_object", name)
    )
    return [cloudpickle.loads(each) for each in gathered]
