"""Copies one rank's model and optimizer to all ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._errors import UsageError
from .._horovod.objects import broadcast_object
from .._horovod.world import ProcessSet, global_process_set, rank
from ._handles import broadcast_async_, synchronize


def broadcast_parameters(
    params: Mapping[str, Any] | list[Tensor] | list[tuple[str, Tensor]],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites tensors with those of rank `root_rank`. Every rank must call this.

    `params` is a `state_dict()`, a list of tensors, or a list of (name, tensor) pairs.
    """
    pairs: list[tuple[str | None, Any]]
    if isinstance(params, Mapping):
        pairs = list(params.items())
    elif isinstance(params, list):
        pairs = [each if isinstance(each, tuple) else (None, each) for each in params]
    else:
        raise UsageError(f"params is a {type(params).__name__}; expected a dict or a list")
    handles = [broadcast_async_(each, root_rank, name, process_set) for name, each in pairs]
    for handle in handles:
        synchronize(handle)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the optimizer state of rank `root_rank`. Every rank must call this.

    `model` is ignored, because the other ranks need not have any state beforehand.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("the state of LBFGS cannot be broadcast")
    is_root = rank() == root_rank
    own = _on_cpu(optimizer.state_dict()) if is_root else None
    state = broadcast_object(own, root_rank, "optimizer_state", process_set)
    if not is_root:
        optimizer.load_state_dict(state)


def _on_cpu(state: Any) -> Any:
    """Moves tensors to the CPU. A pickled GPU tensor would be loaded onto the sender's GPU."""
    if isinstance(state, Mapping):
        return {key: _on_cpu(value) for key, value in state.items()}
    return state.cpu() if isinstance(state, Tensor) else state
