"""What `_on_torch` and `_on_jax` share, since Keras itself implements their variables."""

import contextlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._errors import UsageError
from .._horovod.gradient_kinds import Gradients, Kind, agree
from .._horovod.newcomer import skip_broadcast
from .._horovod.objects import broadcast_object
from .._horovod.world import ProcessSet, global_process_set
from ._version import keras

outside_graph = contextlib.nullcontext
key: Callable[[Any], Hashable] = id


def is_variable(value: object) -> bool:
    return isinstance(value, keras.Variable)


def new_variable(shape: Any, dtype: Any) -> Any:
    return keras.Variable(keras.ops.zeros(shape, dtype), dtype=dtype, trainable=False)


def zeros_like(variable: Any) -> Any:
    return keras.ops.zeros(variable.shape, variable.dtype)


def scaled(gradient: Any, factor: Any) -> Any:
    return gradient * factor


def build_before_first_step(model: Any, then: Callable[[], object]) -> None:
    """Does nothing, because `fit` builds the model before it calls a callback."""


def check_variables(variables: Sequence[Any], alternative: str) -> None:
    if not all(map(is_variable, variables)):
        raise UsageError(f"expected variables of Keras; for tensors, use {alternative}")


def skips_broadcast(variables: Sequence[Any], process_set: ProcessSet) -> bool:
    """Returns whether this is a newcomer, which gets the variables with the elastic state."""
    contents = ((key(each), f"the variable {each.name!r}") for each in variables)
    return skip_broadcast(process_set, lambda: contents)


def note_broadcast(variables: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    """Numbers the variables, so that a reduction can tell those of one name and shape apart."""
    if process_set is global_process_set:
        identities = broadcast_object(list(map(id, variables)), root_rank, "keras.identities")
        for variable, identity in zip(variables, identities, strict=True):
            variable._hvcore_identity = identity


def describe(variable: Any) -> str:
    """Returns a description of a variable that is equal on all ranks."""
    # The numbers in a name depend on what else a rank has built.
    name = re.sub(r"_?\d+", "", getattr(variable, "name", None) or "")
    return f"{name!r} {variable.dtype} {tuple(variable.shape)}"


def with_zeros_where_others_have_gradients(
    gradients: Sequence[Any], variables: Sequence[Any], process_set: ProcessSet
) -> list[Any]:
    """Returns the gradients, with None left only for a variable that has none on any rank."""
    identities: list[Any] = [getattr(each, "_hvcore_identity", None) for each in variables]
    own = Gradients(
        keys=[describe(each) for each in variables],
        kinds=[Kind.NONE if each is None else Kind.DENSE for each in gradients],
        identities=None if None in identities else identities,
    )
    kinds = agree(process_set.communicator(), own, "keras.gradients")
    return [
        zeros_like(variable) if gradient is None and kind == Kind.DENSE else gradient
        for gradient, variable, kind in zip(gradients, variables, kinds, strict=True)
    ]
