"""The asynchronous allgather, broadcast and alltoall, and the broadcast that blocks in place.

A name that ends in an underscore means that the input is overwritten.
"""

import io
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._communicator import Communicator
from .._errors import MismatchError, UsageError
from .._horovod.ops import call_name
from .._horovod.world import ProcessSet, global_process_set
from . import _views as views
from ._handles import new_handle, synchronize
from ._operands import rows_of, stream_of, write_back

__all__ = [
    "allgather_async",
    "alltoall_async",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather_async",
]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts to concatenate the rows of all ranks, in rank order, into a new tensor."""
    comm, label = process_set.communicator(), call_name("allgather", name)
    own = rows_of(tensor, "allgather")
    request = comm.allgather_async(own, name=label, stream=stream_of([own]))
    return new_handle(request, lambda result: views.decoded(result, tensor))


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Starts an allgather of each tensor, all in one call."""
    comm, label = process_set.communicator(), call_name("grouped_allgather", name)
    group = list(tensors)
    own = [rows_of(each, "allgather") for each in group]
    request = comm.grouped_allgather_async(own, name=label, stream=stream_of(own))
    return new_handle(request, lambda results: list(map(views.decoded, results, group)))


def _start_serialized_broadcast(comm: Communicator, tensor: Tensor, root: int, name: str) -> int:
    """Broadcasts a tensor that is not dense, such as a sparse or a quantized one.

    Each rank sends a line that describes its tensor, and the root adds the tensor itself.
    """
    views.require_values(tensor)
    content = io.BytesIO()
    if comm.rank == root:
        torch.save((tensor.to_dense() if tensor.is_mkldnn else tensor).detach().cpu(), content)
    own = f"{views.describe(tensor)}\n".encode() + content.getvalue()

    def finish(gathered: list[bytes]) -> Tensor:
        wanted, _, saved = gathered[root].partition(b"\n")
        for rank, each in enumerate(gathered):
            if rank != root and each and each[:-1] != wanted:
                raise MismatchError(
                    f"in a broadcast, rank {rank} has {each[:-1].decode()}, "
                    f"but the root has {wanted.decode() or 'joined'}"
                )
        if comm.rank != root:
            views.overwrite(tensor, torch.load(io.BytesIO(saved), weights_only=False))
        views.mark_changed(tensor)
        return tensor

    return new_handle(comm.allgather_bytes_async(own, name=name), finish)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts to overwrite `tensor` with that of the rank whose global rank is `root_rank`."""
    comm, label = process_set.communicator(), call_name("broadcast", name)
    root = process_set.place_of(root_rank)
    if views.is_native(tensor) and not views.may_overlap(tensor):
        values = exported = tensor
    elif views.is_dense(tensor):
        values = tensor.detach().clone() if views.may_overlap(tensor) else views.resolved(tensor)
        exported = views.encoded(values)
    else:
        return _start_serialized_broadcast(comm, tensor, root, label)
    request = comm.broadcast_async(
        to_dlpack(exported), root=root, name=label, stream=stream_of([tensor])
    )
    views.mark_changed(tensor)
    if values is tensor or comm.rank == root:
        return new_handle(request, lambda _: tensor)
    return new_handle(request, lambda _: write_back(tensor, values))


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts to copy the tensor of the rank whose global rank is `root_rank` to a new tensor."""
    if not views.is_native(tensor):
        views.require_values(tensor)
    return broadcast_async_(tensor.detach().clone(), root_rank, name, process_set)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Overwrites `tensor` with that of the global rank `root_rank`, and returns it."""
    synchronize(broadcast_async_(tensor, root_rank, name, process_set))
    return tensor


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts to send `splits[r]` rows to each rank r, or equal parts if `splits` is None.

    The result is a new tensor of the rows received, and the number of rows from each rank.
    """
    comm, label = process_set.communicator(), call_name("alltoall", name)
    counts = None if splits is None else torch.as_tensor(splits)
    if counts is not None and (counts.dim() != 1 or counts.is_floating_point()):
        raise UsageError("splits must be whole numbers, one for each rank")
    own, rows = rows_of(tensor, "alltoall"), None if counts is None else counts.tolist()
    request = comm.alltoall_async(own, rows, name=label, stream=stream_of([own]))

    def finish(result: tuple[Tensor, list[int]]) -> tuple[Tensor, Tensor]:
        return views.decoded(result[0], tensor), torch.tensor(result[1], dtype=torch.int32)

    return new_handle(request, finish)
