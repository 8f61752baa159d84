"""What Keras's adapter needs from JAX. `_on_tensorflow` has the same names.

`fit` runs its step in a `StatelessScope`, where a variable stands for a value that is being traced,
and an assignment replaces that value.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from keras.src.backend.common.stateless_scope import get_stateless_scope

from .. import jax as framework
from .._horovod.world import ProcessSet, global_process_set
from ..jax import Compression
from ..jax._collectives import check_compression
from ..jax.elastic import run
from ._plain_variables import (
    build_before_first_step,
    check_variables,
    describe,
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
    "Compression", "build_before_first_step", "check_compression", "framework", "is_variable",
    "key", "new_variable", "outside_graph", "run", "scaled", "zeros_like",
]  # fmt: skip

Function = TypeVar("Function")


def without_autograph(function: Function) -> Function:
    return function


def is_eager() -> bool:
    return get_stateless_scope() is None


def to_tensor(value: Any) -> Any:
    """Converts a variable or a list of numbers. Any other pytree stays one."""
    is_numbers = isinstance(value, list | tuple) and all(map(np.isscalar, jax.tree.leaves(value)))
    if is_numbers:
        return jnp.asarray(value)
    return jax.tree.map(lambda each: each.value if is_variable(each) else each, value)


def to_dense(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value, sparse=False)


def snapshot(variable: Any) -> Any:
    """Returns a copy of the present value, because a step of `fit` frees its inputs."""
    return jnp.copy(to_dense(variable))


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """Returns a copy of a tensor, a variable or a Python value."""
    return np.array(value)


def one_or_nan(gradients: list[Any]) -> Any:
    """Returns 1 if all gradients are finite, and otherwise NaN."""
    is_finite = jnp.array([jnp.isfinite(to_dense(each)).all() for each in gradients]).all()
    return jnp.where(is_finite, 1.0, np.nan)


def cond(condition: Any, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    """Runs one of two functions that assign to variables."""
    if not isinstance(condition, jax.core.Tracer):
        (if_true if condition else if_false)()
        return
    scope = get_stateless_scope()
    before = scope.state_mapping

    def values_after(branch: Callable[[], None]) -> list[Any]:
        scope.state_mapping = dict(before)
        branch()
        return [scope.state_mapping[each] for each in before]

    branches = [functools.partial(values_after, each) for each in (if_true, if_false)]
    scope.state_mapping = dict(zip(before, jax.lax.cond(condition, *branches), strict=True))


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Gives Keras variables the values that they have on rank `root_rank`. `inplace` is ignored."""
    variables = list(variables)
    check_variables(variables, "hvd.broadcast")
    if skips_broadcast(variables, process_set):
        return
    values = framework.broadcast(
        [each.value for each in variables],
        root_rank,
        name="keras.variables",
        process_set=process_set,
    )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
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

    The results are dense. In a stateless step, all ranks must have None for the same variables.
    """
    if is_eager():
        gradients = with_zeros_where_others_have_gradients(gradients, variables, process_set)
    # The ranks compare the keys of a pytree.
    described = [
        {describe(variable): None if gradient is None else to_dense(gradient)}
        for gradient, variable in zip(gradients, variables, strict=True)
    ]
    reduced = framework.allreduce(
        described,
        op=op,
        prescale_factor=1 / gradient_predivide_factor,
        postscale_factor=gradient_predivide_factor,
        compression=compression,
        name="keras.gradients",
        process_set=process_set,
    )
    return [gradient for each in reduced for gradient in each.values()]
