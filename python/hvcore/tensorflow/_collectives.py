"""Horovod's collectives for TensorFlow. They return new tensors, and are differentiable.

Every rank of the process set must make each call. They work both eagerly and in `tf.function`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .. import _core
from .._errors import CollectiveError, UsageError
from .._horovod.ops import Average, Sum, chosen_op, reduce_op
from .._horovod.world import ProcessSet, global_process_set, rank
from .._request import Request
from .._tensors import like
from ._graph import run

__all__ = [
    "Compression", "allgather", "allreduce", "alltoall", "broadcast", "grouped_allgather",
    "grouped_allreduce", "grouped_reducescatter", "reducescatter",
]  # fmt: skip

Tensors = Sequence[tf.Tensor]


class Compression:
    """The types to which floating-point tensors can be converted for their transfer."""

    none = _core.Compression.NONE
    fp16 = _core.Compression.FLOAT16
    bf16 = _core.Compression.BFLOAT16
    int8 = _core.Compression.INT8


def _specs_like(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(each.shape, each.dtype) for each in tensors]


def _specs_with_any_rows(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec([None] + each.shape[1:], each.dtype) for each in tensors]  # noqa: RUF005


def _empty_like(tensors: Tensors) -> list[tf.Tensor]:
    """Allocates outputs. Inputs are not overwritten, since TensorFlow shares their buffers."""
    return [like(each, _core.empty_like(each)) for each in tensors]


def _with_gradient(
    forward: Callable[[Tensors], Tensors], backward: Callable[[Tensors], Tensors], tensors: Tensors
) -> list[tf.Tensor]:
    """Returns `forward(tensors)`, with `backward` as the function that computes its gradient."""

    @tf.custom_gradient
    def collective(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        def gradient(*upstream: Any) -> Tensors:
            filled = zip(upstream, outputs, strict=True)
            return backward(
                [tf.zeros_like(y) if g is None else tf.convert_to_tensor(g) for g, y in filled]
            )

        outputs = forward(inputs)
        return outputs, gradient

    return list(collective(*tensors)) if tensors else []


def _converted(tensors: Sequence[Any]) -> list[tf.Tensor]:
    converted = [tf.convert_to_tensor(each) for each in tensors]
    for dtype in (each.dtype for each in converted):
        if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            raise UsageError(f"tensors of {dtype.name} are not supported")
    return converted


def _gradient_name(name: str | None) -> str | None:
    return name and f"{name}.gradient"


def _allreduce_slices(
    slices: tf.IndexedSlices, op: int, factor: float, process_set: ProcessSet, name: str | None
) -> tf.IndexedSlices:
    if op not in (Average, Sum):
        raise UsageError("IndexedSlices take Average or Sum; use sparse_as_dense for others")
    values, indices = grouped_allgather(
        [slices.values, slices.indices], name, process_set=process_set
    )
    scale = factor / (len(process_set.ranks) if op == Average else 1)
    return tf.IndexedSlices(values if scale == 1 else values * scale, indices, slices.dense_shape)


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: _core.Compression = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    name: str | None = None,
) -> list[Any]:
    """Returns the reductions of several tensors over all ranks. The default is the average.

    `IndexedSlices` are reduced by gathering every rank's slices. The devices are ignored.
    """
    code = chosen_op(op, average)
    reduction = reduce_op(code)

    def start(inputs: list[tf.Tensor], label: str) -> Request[Any]:
        return process_set.communicator().grouped_allreduce_async(
            inputs,
            _empty_like(inputs),
            name=label,
            op=reduction,
            prescale=prescale_factor,
            postscale=postscale_factor,
            compression=compression,
        )

    dense = _with_gradient(
        lambda own: run("allreduce", name, start, own, _specs_like(own)),
        lambda backward: run(
            "allreduce", _gradient_name(name), start, backward, _specs_like(backward)
        ),
        _converted([each for each in tensors if not isinstance(each, tf.IndexedSlices)]),
    )[::-1]
    factor = prescale_factor * postscale_factor
    return [
        _allreduce_slices(each, code, factor, process_set, name and f"{name}.{index}")
        if isinstance(each, tf.IndexedSlices)
        else dense.pop()
        for index, each in enumerate(tensors)
    ]


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: _core.Compression = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the reduction of `tensor` over all ranks. The default is the average."""
    factors = prescale_factor, postscale_factor
    code = chosen_op(op, average)
    return grouped_allreduce(
        [tensor], None, "", "", compression, code, *factors, process_set, name
    )[0]


def grouped_allgather(
    tensors: Sequence[Any], name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> list[tf.Tensor]:
    """Returns the allgather of each tensor, all in one call."""
    inputs = _converted(tensors)

    def start(own: list[tf.Tensor], label: str) -> Request[Any]:
        return process_set.communicator().grouped_allgather_async(own, name=label)

    def backward(gradients: Tensors) -> Tensors:
        averages = grouped_allreduce(gradients, name=_gradient_name(name), process_set=process_set)
        rows = tf.stack([tf.shape(each)[0] for each in inputs])
        rows_by_rank = allgather(rows[None], _gradient_name(name), process_set=process_set)
        firsts = tf.reduce_sum(rows_by_rank[: process_set.rank()], 0)
        return [each[firsts[i] : firsts[i] + rows[i]] for i, each in enumerate(averages)]

    return _with_gradient(
        lambda own: run("allgather", name, start, own, _specs_with_any_rows(own)), backward, inputs
    )


def allgather(
    tensor: Any, name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> tf.Tensor:
    """Returns the rows of all ranks, in rank order. Their number may differ between ranks."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Returns the tensor of the rank whose global rank is `root_rank`."""

    def start(own: list[tf.Tensor], label: str) -> Request[Any]:
        comm, root = process_set.communicator(), process_set.place_of(root_rank)
        copy = tf.raw_ops.DeepCopy(x=own[0])
        return comm.broadcast_async(copy, root=root, name=label)

    def backward(gradients: Tensors) -> Tensors:
        average = allreduce(gradients[0], name=_gradient_name(name), process_set=process_set)
        return [average if rank() == root_rank else tf.zeros_like(average)]

    return _with_gradient(
        lambda own: run("broadcast", name, start, own, _specs_like(own)),
        backward,
        _converted([tensor]),
    )[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to each rank r, or equal parts, and returns the rows received.

    With `splits`, it also returns the number of rows that came from each rank.
    """

    def start(own: list[tf.Tensor], label: str) -> Request[Any]:
        return process_set.communicator().alltoall_async(own[0], own[1].numpy(), name=label)

    def forward(own: Tensors) -> Tensors:
        counts = tf.TensorSpec([len(process_set.ranks)], tf.int32)
        results.extend(
            run("alltoall", name, start, [*own, rows], [*_specs_with_any_rows(own), counts])
        )
        return results[:1]

    def backward(gradients: Tensors) -> Tensors:
        sent, _ = alltoall(gradients[0], results[1], _gradient_name(name), process_set=process_set)
        return [tf.concat([sent, tf.zeros_like(inputs[0][tf.shape(sent)[0] :])], 0)]

    inputs, results = _converted([tensor]), list[tf.Tensor]()
    rows = tf.cast([] if splits is None else splits, tf.int64)
    [output] = _with_gradient(forward, backward, inputs)
    return output if splits is None else (output, results[1])


def grouped_reducescatter(
    tensors: Sequence[Any],
    *,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """Reduces each tensor over all ranks, and returns this rank's share of its rows."""
    if op not in (Average, Sum):
        raise CollectiveError("reducescatter takes Average or Sum")

    def start(own: list[tf.Tensor], label: str) -> Request[Any]:
        return process_set.communicator().grouped_reducescatter_async(
            own, name=label, op=reduce_op(op), prescale=prescale_factor, postscale=postscale_factor
        )

    def backward(gradients: Tensors) -> Tensors:
        scale = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Sum else 1)
        scaled = [each * scale for each in gradients]
        return grouped_allgather(scaled, _gradient_name(name), process_set=process_set)

    return _with_gradient(
        lambda own: run("reducescatter", name, start, own, _specs_with_any_rows(own)),
        backward,
        _converted(tensors),
    )


def reducescatter(tensor: Any, **options: Any) -> tf.Tensor:
    """Does what `grouped_reducescatter` does for one tensor, and takes the same options."""
    return grouped_reducescatter([tensor], **options)[0]
