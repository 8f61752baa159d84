"""Makes a PyTorch optimizer data-parallel."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import UsageError
from .._horovod.ops import Adasum, Average, reduce_op
from .._horovod.world import ProcessSet, global_process_set, stays_alone
from ._adasum_optimizer import CombiningUpdates
from ._compression import Compression, Compressor
from ._distributed import Options, checked_passes, next_name
from ._parameter_names import group_parameters, names_of
from ._reducing_optimizer import ReducingGradients
from ._reduction import Reduction


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer whose steps use the gradients of all ranks.

    The result is an instance of a subclass of `optimizer`'s class, and shares its state. All ranks
    must make and step their optimizers in the same order.

    A gradient is reduced after `backward_passes_per_step` passes. `groups` is a number of groups,
    or lists of parameters, whose gradients are each reduced in one call. The gradients are divided
    by `gradient_predivide_factor` before the average, and multiplied by it afterwards.
    """
    if not hasattr(optimizer, "param_groups"):
        raise UsageError(f"expected a PyTorch optimizer, not {type(optimizer).__name__}")
    reduce_op(op)
    if gradient_predivide_factor != 1 and (op != Average or not gradient_predivide_factor > 0):
        raise UsageError("gradient_predivide_factor must be positive, and needs op=Average")
    if num_groups:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    if process_set.process_set_id is None:
        process_set.communicator()  # This raises an error that says what is missing.
    reduction = Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set)
    passes = checked_passes(backward_passes_per_step)
    names = names_of(optimizer, named_parameters)
    options = Options(reduction, passes, names, group_parameters(names, groups))
    mixin = CombiningUpdates if op == Adasum and not stays_alone() else ReducingGradients
    made = mixin._wrap(optimizer, options)
    made._start(next_name("optimizer", process_set))
    return made
