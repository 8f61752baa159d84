"""Reduces gradients over the ranks, also if the ranks have gradients for different variables."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import tensorflow as tf

from .._communicator import Communicator
from .._errors import UsageError
from .._horovod.gradient_kinds import Gradients, Kind, agree, preview
from .._horovod.ops import Average, reduce_op
from .._horovod.world import ProcessSet, global_process_set, stays_alone
from ._collectives import grouped_allreduce
from ._errors import public
from ._graph import channel, check_graph, query, run
from ._variables import is_variable, key_of, record_of, unwrapped
from .compression import Compression, as_compressor

_PREVIEW_SECONDS = 30
"""How long tracing waits for the other ranks, which may be waiting for this one elsewhere."""

_previews: dict[tuple[int, ...], Future[list[set[Kind]] | None]] = {}
"""The ranks' kinds of gradients when this rank asked for them, for each list of variables."""


def check_options(compression: Any, op: int, gradient_predivide_factor: float) -> None:
    """Raises an error if `reduce_gradients` would refuse these options."""
    as_compressor(compression)
    reduce_op(op)
    if gradient_predivide_factor != 1 and (op != Average or not gradient_predivide_factor > 0):
        raise UsageError("gradient_predivide_factor must be positive, and needs op=Average")


@public
def reduce_gradients(
    gradients: Iterable[Any],
    variables: Iterable[Any],
    *,
    op: int = Average,
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    name: str | None = None,
    local_variables: Iterable[Any] = (),
    scale_local_gradients: bool = True,
    use_generic_names: bool = False,
) -> list[Any]:
    """Returns the gradient of each variable, reduced over the ranks.

    Every rank must pass the same variables in the same order, also those whose gradient is None,
    and the same `name`. Otherwise all raise `MismatchError`. None counts as zeros, unless all ranks
    have None, which is then the result. The result is sparse if no rank has a dense gradient.

    A graph cannot choose between these forms when it runs. If the ranks' kinds differ for a
    variable in the first trace that is not all dense, its gradient is a tensor in all later runs.
    If they differ only later, all ranks raise an error.

    The gradients of `local_variables` are not reduced. With `scale_local_gradients`, they are
    divided by the number of ranks. With `use_generic_names`, only types and shapes are compared.
    `groups` is ignored, because all gradients are reduced in one call.
    """
    check_options(compression, op, gradient_predivide_factor)
    results, variables = list(gradients), [unwrapped(each) for each in variables]
    if len(results) != len(variables):
        raise UsageError(f"there are {len(results)} gradients for {len(variables)} variables")
    if process_set.included() is False or stays_alone(process_set):
        return results
    local = {id(unwrapped(each)) for each in local_variables}
    shared = [index for index, each in enumerate(variables) if id(each) not in local]
    name = f"hvcore.gradients.{name}" if name else "hvcore.gradients"

    own = [_kind_of(results[index], sparse_as_dense) for index in shared]
    sources = [variables[index] for index in shared]
    kinds, checks = _agree(own, sources, not use_generic_names, name, process_set)
    present = {index: kind for index, kind in zip(shared, kinds, strict=True) if kind != Kind.NONE}
    with tf.control_dependencies(checks):
        reduced = grouped_allreduce(
            [_as_kind(results[index], variables[index], kind) for index, kind in present.items()],
            compression=compression,
            op=op,
            prescale_factor=1 / gradient_predivide_factor,
            postscale_factor=gradient_predivide_factor,
            process_set=process_set,
            ignore_name_scope=True,
            name=name,
        )
    for index, each in zip(present, reduced, strict=True):
        results[index] = each
    for index, variable in enumerate(variables):
        if scale_local_gradients and id(variable) in local and results[index] is not None:
            results[index] = _divide(results[index], query(process_set.size))
    return results


def _kind_of(gradient: Any, sparse_as_dense: bool) -> Kind:
    if gradient is None:
        return Kind.NONE
    is_sparse = isinstance(gradient, tf.IndexedSlices) and not sparse_as_dense
    return Kind.SPARSE if is_sparse else Kind.DENSE


def _as_kind(gradient: Any, variable: Any, kind: Kind) -> Any:
    if gradient is not None:
        return tf.convert_to_tensor(gradient) if kind == Kind.DENSE else gradient
    if kind == Kind.DENSE:
        return tf.zeros_like(variable)
    no_indices = tf.zeros([0], tf.int64)
    return tf.IndexedSlices(tf.gather(variable, no_indices), no_indices, tf.shape(variable))


def _divide(gradient: Any, divisor: tf.Tensor) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = _divide(gradient.values, divisor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient / tf.cast(divisor, gradient.dtype)


def _agree(
    kinds: list[Kind], sources: Sequence[Any], with_names: bool, name: str, process_set: ProcessSet
) -> tuple[list[Kind], list[tf.Tensor]]:
    """Returns the kinds of the reduced gradients, and the checks that the reduction must follow."""
    own = Gradients([key_of(each, with_names) for each in sources], kinds)
    records = [record_of(each) for each in sources if is_variable(each)]
    in_graph = not tf.executing_eagerly()
    if in_graph:
        check_graph()
        first = _preview(own, tuple(each.number for each in records), name, process_set)
        own = replace(own, kinds=_kinds_in_graph(kinds, first), is_fixed=True)

    def collective(comm: Communicator, _: list[tf.Tensor], label: str) -> list[tf.Tensor]:
        known = [each.identity for each in records if each.identity is not None]
        identities = known if with_names and len(known) == len(sources) else None
        return [tf.constant(agree(comm, replace(own, identities=identities), label), tf.int32)]

    [agreed] = run(collective, name, process_set, [], [tf.TensorSpec([len(kinds)], tf.int32)])
    if in_graph:
        return list(own.kinds), [agreed]
    return [Kind(each) for each in agreed.numpy()], []


def _preview(
    own: Gradients, numbers: tuple[int, ...], name: str, process_set: ProcessSet
) -> list[set[Kind]] | None:
    """Returns the kinds that the ranks had when this one asked about these variables, if known.

    A rank asks in its first trace that has a gradient which is not dense, since no answer could
    change a dense one. It may trace again while the others run their graphs, so it asks only once.
    """
    key = id(process_set), hash(tuple(own.keys)), *numbers
    if all(kind == Kind.DENSE for kind in own.kinds):
        return None
    if key not in _previews:
        comm = process_set.communicator()
        _previews[key] = channel(process_set, name).start(lambda: preview(comm, own, name))
        wait([_previews[key]], _PREVIEW_SECONDS)
    first = _previews[key]
    return first.result() if first.done() and first.exception() is None else None


def _kinds_in_graph(own: list[Kind], first: list[set[Kind]] | None) -> list[Kind]:
    """Assumes that the ranks stay alike for the variables for which they were alike at first."""
    if first is None:
        return own
    return [
        max(kind, *kinds) if len(kinds) > 1 else kind
        for kind, kinds in zip(own, first, strict=True)
    ]
