"""Identifies and broadcasts variables of TensorFlow, Keras 2 and Keras 3."""

import itertools
import re
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from .._communicator import Communicator
from .._errors import MismatchError, UsageError
from .._horovod.gradient_kinds import first_difference
from .._horovod.newcomer import skip_broadcast
from .._horovod.world import ProcessSet, global_process_set
from ._collectives import broadcast, broadcast_serialized
from ._errors import public
from ._graph import run, scoped

_numbers = itertools.count()


@dataclass
class Record:
    """What this rank knows about a variable."""

    form: str
    """Its type and shape."""

    name: str
    """Its name without scopes and numbers, which depend on what else a rank has built."""

    number: int = field(default_factory=lambda: next(_numbers))
    """A number that no other variable of this process has."""

    identity: int | None = None
    """The root's number for the variable in its last broadcast to all ranks."""


_records: dict[int, Record] = {}


def is_variable(source: Any) -> bool:
    """Returns whether `source` is a variable of TensorFlow or Keras, and not a tensor."""
    return hasattr(source, "assign")


def is_table(weight: Any) -> bool:
    """Returns whether `weight` is a lookup table, which Keras 2 lists among a model's variables."""
    return hasattr(weight, "get_tensors") and hasattr(weight, "set_weights")


def unwrapped(source: Any) -> Any:
    """Returns the TensorFlow variable within a variable of Keras 3, or else `source` itself."""
    inner = getattr(source, "_value", None)
    return inner if isinstance(inner, tf.Variable) else source


def local_key(variable: Any) -> Hashable:
    """Returns what identifies a variable in this process, also when Keras has wrapped it."""
    return getattr(unwrapped(variable), "_unique_id", id(variable))


def record_of(variable: Any) -> Record:
    """Returns the record of a variable. Variables cannot be hashed, so this goes by their `id`."""
    variable = unwrapped(variable)
    if id(variable) not in _records:
        form = f"{tf.as_dtype(variable.dtype).name} {tf.TensorShape(variable.shape)}"
        _records[id(variable)] = Record(form, re.sub(r".*/|_?\d+|:", "", variable.name))
        weakref.finalize(variable, _records.pop, id(variable))
    return _records[id(variable)]


def key_of(source: Any, with_name: bool) -> str:
    """Describes a variable, or a tensor that a tape has watched, in the same way on all ranks."""
    if not is_variable(source):
        return "a tensor"
    record = record_of(source)
    return f"{record.name!r} {record.form}" if with_name else record.form


def _compare(
    variables: Sequence[Any], tables: int, root_rank: int, name: str, process_set: ProcessSet
) -> None:
    """Fails on all ranks unless their variables match, and otherwise records their identities."""
    records = [record_of(each) for each in variables]
    keys = "\n".join([each.form for each in records] + ["a vocabulary"] * tables).encode()

    def collective(comm: Communicator, _: list[tf.Tensor], label: str) -> list[Any]:
        root = process_set.place_of(root_rank)
        gathered = comm.allgather_bytes(keys, name=label)
        if any(each != keys for each in gathered):
            difference = first_difference([each.decode().splitlines() for each in gathered])
            raise MismatchError(
                f"the ranks broadcast different variables: {difference}. "
                "Build the model and the optimizer on every rank before the broadcast"
            )
        if process_set is global_process_set:
            # The root's rank keeps the numbers of different roots apart.
            numbers = np.array([each.number << 24 | root for each in records], np.int64)
            comm.broadcast(numbers, root=root, name=label)
            for record, number in zip(records, numbers.tolist(), strict=True):
                record.identity = number
        return []

    run(collective, f"broadcast.{name}", process_set, [], [])


@public
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gives variables of any type the values that they have on rank `root_rank`, and returns them.

    The ranks' variables are matched by their position.
    """
    if is_variable(variables) or tf.is_tensor(variables):
        raise UsageError("expected a list of variables; put a single variable in a list")
    given = list(variables)
    variables = [unwrapped(each) for each in given if not is_table(each)]
    tables = [each for each in given if is_table(each)]
    for each in variables:
        if not is_variable(each):
            raise UsageError(f"expected variables, but got a {type(each).__name__}; use broadcast")
    if tables and not tf.executing_eagerly():
        raise UsageError("Keras 2's vocabularies can be broadcast only outside a tf.function")
    contents = ((local_key(each), f"the variable {each.name!r}") for each in variables)
    if tf.executing_eagerly() and skip_broadcast(process_set, lambda: contents):
        return given
    # All the calls have one name, so that a graph runs them in order, and holds one copy at a time.
    name = scoped(name, False) or "hvcore.variables"
    _compare(variables, len(tables), root_rank, name, process_set)
    for each in variables:
        value = tf.convert_to_tensor(each)
        if each.shape.is_fully_defined():
            each.assign(broadcast(value, root_rank, name, True, process_set))
        else:
            each.assign(broadcast_serialized(value, root_rank, name, process_set))
    for each in tables:
        tensors = each.get_tensors()
        each.set_weights([broadcast_serialized(t, root_rank, name, process_set) for t in tensors])
    return given


@public
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Gives variables of any type the values that they have on rank `root_rank`.

    `inplace` is ignored, because only one variable is copied at a time.
    """
    broadcast_(variables, root_rank, None, process_set)
