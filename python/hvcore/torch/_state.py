"""Copies nested state from one rank to all, tensor by tensor and in place.

The root first sends everything but the dense tensors. Each other rank checks that against its own
state, and chooses the memory for each tensor. Nothing is overwritten unless all ranks succeed.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._errors import MismatchError
from .._horovod.outline import Outline, find_misfit
from .._horovod.world import ProcessSet
from . import _pickling as pickling
from ._async_movement import broadcast_async_
from ._handles import synchronize
from ._pickling import Path
from ._views import may_overlap, view_key

_NAME = "broadcast_state"
"""Models and optimizers share the names of their calls, so that a mix-up fails at once."""


class StateAccess(Protocol):
    """Reads and writes this rank's state of a model or an optimizer."""

    parameters: Sequence[Tensor]
    """The tensors to which the state refers, but which are not part of it."""

    def outline(self, is_root: bool) -> Outline:
        """Describes each part that all ranks must have. None matches any description."""

    def read(self, is_root: bool) -> Any:
        """Returns the state. Off the root, the result only offers its tensors for reuse."""

    def write(self, state: Any) -> None:
        """Takes over a state that `read` has returned, here or on another rank."""


class _TensorHeader(NamedTuple):
    """What a rank needs to know to receive one of the root's tensors."""

    path: Path | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None  # This is None for a contiguous result.
    is_cuda: bool
    requires_grad: bool


def broadcast_state(
    access: Callable[[], StateAccess], root_rank: int, process_set: ProcessSet
) -> None:
    """Gives all ranks the root's state, or raises an error on all of them."""
    comm, root = process_set.communicator(), process_set.place_of(root_rank)
    is_root = comm.rank == root
    header = b""
    with _failing_together(process_set):
        own = access()
        outline = own.outline(is_root)
        if is_root:
            state = own.read(is_root)
            data, tensors = pickling.dumps(state, own.parameters)
            header = pickle.dumps((outline, data, _headers_of(tensors, state, own.parameters)))
    header = comm.broadcast_bytes(header, root=root, name=f"{_NAME}.header")
    with _failing_together(process_set):
        roots_outline, data, headers = pickle.loads(header)
        if not is_root:
            _compare(outline, roots_outline)
            tensors = _targets_for(headers, own.read(is_root), own.parameters)
    _broadcast_tensors(tensors, root_rank, process_set)
    with _failing_together(process_set):
        if not is_root:
            own.write(pickling.loads(data, tensors, own.parameters))


@contextmanager
def _failing_together(process_set: ProcessSet) -> Iterator[None]:
    """Raises an error on every rank if the body, which must not communicate, raises on any."""
    comm = process_set.communicator()
    try:
        yield
    except Exception as error:
        comm.allgather_bytes(f"{type(error).__name__}: {error}".encode(), name=f"{_NAME}.errors")
        raise
    for rank, text in enumerate(comm.allgather_bytes(b"", name=f"{_NAME}.errors")):
        if text:
            failed = process_set.ranks[rank]
            raise MismatchError(f"the broadcast failed on rank {failed} with {text.decode()}")


def _compare(own: Outline, roots: Outline) -> None:
    if misfit := find_misfit(own, roots, "on this rank", "on the root"):
        raise MismatchError(f"{misfit}; build the same model and optimizer on all ranks")


def _headers_of(
    tensors: list[Tensor], state: Any, parameters: Sequence[Tensor]
) -> list[_TensorHeader]:
    paths: dict[object, Path] = {}
    for path, tensor in pickling.tensors_by_path(state, parameters).items():
        paths.setdefault(view_key(tensor), path)

    def header_of(tensor: Tensor) -> _TensorHeader:
        # A fused optimizer needs its state in the memory format of the parameter.
        strides = (
            None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        )
        path, shape = paths.get(view_key(tensor)), tuple(tensor.shape)
        return _TensorHeader(
            path, shape, tensor.dtype, strides, tensor.is_cuda, tensor.requires_grad
        )

    return list(map(header_of, tensors))


def _targets_for(
    headers: list[_TensorHeader], state: Any, parameters: Sequence[Tensor]
) -> list[Tensor]:
    """Returns this rank's tensor at the same path where that fits, and otherwise a new one."""
    own = pickling.tensors_by_path(state, parameters)
    gpu = next((each.device for each in (*parameters, *own.values()) if each.is_cuda), "cuda")
    taken: set[object] = set()
    targets = []
    for header in headers:
        target = None if header.path is None else own.get(header.path)
        if target is None or not _fits(target, header) or view_key(target) in taken:
            target = _allocate(header, gpu if header.is_cuda else "cpu")
        taken.add(view_key(target))
        targets.append(target)
    return targets


def _fits(target: Tensor, header: _TensorHeader) -> bool:
    wanted = header.shape, header.dtype, header.is_cuda
    return (target.shape, target.dtype, target.is_cuda) == wanted and not may_overlap(target)


def _allocate(header: _TensorHeader, device: torch.device | str) -> Tensor:
    options: Any = {"dtype": header.dtype, "device": device, "requires_grad": header.requires_grad}
    if header.strides is None:
        return torch.empty(header.shape, **options)
    return torch.empty_strided(header.shape, header.strides, **options)


def _broadcast_tensors(tensors: list[Tensor], root_rank: int, process_set: ProcessSet) -> None:
    """Has many broadcasts in flight at once, but never two whose tensors share a storage."""
    by_storage: dict[int, int] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel() > 0:
            storage = tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
            if storage in by_storage:
                synchronize(by_storage[storage])
            by_storage[storage] = broadcast_async_(
                tensor, root_rank, f"{_NAME}.{index}", process_set
            )
    for handle in by_storage.values():
        synchronize(handle)
