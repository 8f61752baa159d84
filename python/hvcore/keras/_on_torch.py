"""What Keras's adapter needs from PyTorch. `_on_tensorflow` has the same names."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .. import torch as framework
from .._errors import UsageError
from .._horovod.world import ProcessSet, global_process_set
from ..torch import Compression
from ..torch.elastic import run
from ._plain_variables import (
    build_before_first_step,
    check_variables,
    is_variable,
    key,
    new_variable,
    note_broadcast,
    outside_graph,
    scaled,
    skips_broadcast,
    with_zeros_where_others_have_gradients,
    zeros_like,
)
from ._version import keras

__all__ = [
    "Compression", "build_before_first_step", "framework", "is_variable", "key", "new_variable",
    "outside_graph", "run", "scaled", "zeros_like",
]  # fmt: skip

without_autograph = torch.compiler.disable


def is_eager() -> bool:
    return True


def to_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):  # Keras would narrow 64-bit types.
        return torch.from_numpy(np.array(value))
    return keras.ops.convert_to_tensor(value)


def to_dense(value: Any) -> Any:
    return to_tensor(value).detach().to_dense()


def snapshot(variable: Any) -> Any:
    """Returns the present value, which later updates do not change."""
    return to_tensor(variable).detach().clone()


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """Returns a copy of a tensor, a variable or a Python value."""
    is_tensor = is_variable(value) or torch.is_tensor(value)
    return np.array(keras.ops.convert_to_numpy(value) if is_tensor else value)


def one_or_nan(gradients: list[Any]) -> float:
    """Returns 1 if all gradients are finite, and otherwise NaN."""
    return 1.0 if all(to_dense(each).isfinite().all() for each in gradients) else np.nan


def cond(condition: Any, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    (if_true if condition else if_false)()


def check_compression(compression: Any) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise UsageError(f"compression is {compression!r}, which lacks compress and decompress")


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Gives Keras variables the values that they have on rank `root_rank`. `inplace` is ignored."""
    variables = list(variables)
    check_variables(variables, "broadcast_parameters")
    if skips_broadcast(variables, process_set):
        return
    tensors = [each.value.detach() for each in variables]
    framework.broadcast_parameters(tensors, root_rank, process_set)
    note_broadcast(variables, root_rank, process_set)


def reduce_gradients(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    *,
    op: int,
    compression: Any,
    sparse_as_dense: bool,
    gradient_predivide_factor: float,
    process_set: ProcessSet,
) -> list[Any]:
    """Returns each variable's gradient, reduced over the ranks, or None if no rank has one.

    The results are always dense, because Keras's optimizers for PyTorch need that.
    """
    gradients = with_zeros_where_others_have_gradients(gradients, variables, process_set)
    present = [to_dense(each) for each in gradients if each is not None]
    if not present:
        return gradients
    reduced = iter(
        framework.grouped_allreduce(
            present,
            name="keras.gradients",
            compression=compression,
            op=op,
            prescale_factor=1 / gradient_predivide_factor,
            postscale_factor=gradient_predivide_factor,
            process_set=process_set,
        )
    )
    return [None if each is None else next(reduced) for each in gradients]
