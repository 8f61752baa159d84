"""Copies one rank's model, optimizer or objects to all ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._horovod.newcomer import skip_broadcast
from .._horovod.objects import allgather_object, broadcast_object
from .._horovod.world import ProcessSet, global_process_set
from ._model_state import access_to
from ._optimizer_state import OptimizerAccess
from ._state import broadcast_state

__all__ = [
    "allgather_object", "broadcast_object", "broadcast_optimizer_state", "broadcast_parameters",
]  # fmt: skip


def broadcast_parameters(
    params: Mapping[str, Any] | list[Tensor] | list[tuple[str, Tensor]] | torch.nn.Module,
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites `params` with those of rank `root_rank`. Every rank must call this.

    `params` is a `state_dict()`, a list of tensors, a list of (name, tensor) pairs, or a module.
    Tensors are overwritten in place, and other entries are replaced. If the ranks differ in their
    keys, or in a tensor's type, shape or layout, all of them raise an error and change nothing.
    """
    if not skip_broadcast(process_set, lambda: access_to(params).contents()):
        broadcast_state(lambda: access_to(params), root_rank, process_set)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the optimizer state of rank `root_rank`. Every rank must call this.

    The parameter groups, and the tensors that a rank has already, are overwritten in place. `model`
    is ignored, because the other ranks need not have any state beforehand.
    """
    if not skip_broadcast(process_set, lambda: OptimizerAccess(optimizer).contents()):
        broadcast_state(lambda: OptimizerAccess(optimizer), root_rank, process_set)
