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
    none = _core.Compression.NONE
    fp16 = _core.Compression.FLOAT16
    bf16 = _core.Compression.BFLOAT16


def _same(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(each.shape, each.dtype) for each in tensors]


def _any_rows(tensors: Tensors) -> list[tf.TensorSpec]:
    return [tf.TensorSpec([None] + each.shape[1:], each.dtype) for each in tensors]  # noqa: RUF005


def _fresh(tensors: Tensors) -> list[tf.Tensor]:
    """TensorFlow shares its buffers freely, so results go in new ones."""
    return [like(each, _core.empty_like(each)) for each in tensors]


def _with_gradient(
    forward: Callable[[Tensors], Tensors], back: Callable[[Tensors], Tensors], tensors: Tensors
) -> list[tf.Tensor]:
    @tf.custom_gradient
    def collective(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        def gradient(*upstream: Any) -> Tensors:
            filled = zip(upstream, outputs, strict=True)
            return back(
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


def _of_gradient(name: str | None) -> str | None:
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
    """`IndexedSlices` are gathered. The devices play no part."""
    code = chosen_op(op, average)
    rule = reduce_op(code)

    def start(inputs: list[tf.Tensor], label: str) -> Request[Any]:
        return process_set.communicator().grouped_allreduce_async(
            inputs,
            _fresh(inputs),
            name=label,
            op=rule,
            prescale=prescale_factor,
            postscale=postscale_factor,
            compression=compression,
        )

    dense = _with_gradient(
        lambda own: run("allreduce", name, start, own, _same(own)),
        lambda back: run("allreduce", _of_gradient(name), start, back, _same(back)),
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
    factors = prescale_factor, postscale_factor
    code = chosen_op(op, average)
    return grouped_allreduce(
        [tensor], None, "", "", compression, code, *factors, process_set, name
    )[0]


def grouped_allgather(
    tensors: Sequence[Any], name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> list[tf.Tensor]:
    inputs = _converted(tensors)

    def start(own: list[tf.Tensor], label: str) -> Request[Any]:
        return process_set.communicator().grouped_allgather_async(own, name=label)

    def back(gradients: Tensors) -> Tensors:
        averages = grouped_allreduce(gradients, name=_of_gradient(name), process_set=process_set)
        rows = tf.stack([tf.shape(each)[0] for each in inputs])
        everyones = allgather(rows[None], _of_gradient(name), process_set=process_set)
        firsts = tf.reduce_sum(everyones[: process_set.rank()], 0)
        return [each[firsts[i] : firsts[i] + rows[i]] for i, each in enumerate(averages)]

    return _with_gradient(
        lambda own: run("allgather", name, start, own, _any_rows(own)), back, inputs
    )


def allgather(
    tensor: Any, name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> tf.Tensor:
    return grouped_allgather([tensor], name, process_set=process_set)[0]


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    def start(own: list[tf.Tensor], label: str) -> Request[Any]:
        comm, root = process_set.communicator(), process_set.place_of(root_rank)
        copy = tf.raw_ops.DeepCopy(x=own[0])
        return comm.broadcast_async(copy, root=root, name=label)

    def back(gradients: Tensors) -> Tensors:
        average = allreduce(gradients[0], name=_of_gradient(name), process_set=process_set)
        return [average if rank() == root_rank else tf.zeros_like(average)]

    return _with_gradient(
        lambda own: run("broadcast", name, start, own, _same(own)), back, _converted([tensor])
    )[0]


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the output; with `splits`, also how many rows came from each rank."""

    def start(own: list[tf.Tensor], label: str) -> Request[Any]:
        return process_set.communicator().alltoall_async(own[0], own[1].numpy(), name=label)

    def forward(own: Tensors) -> Tensors:
        counts = tf.TensorSpec([len(process_set.ranks)], tf.int32)
        results.extend(run("alltoall", name, start, [*own, rows], [*_any_rows(own), counts]))
        return results[:1]

    def back(gradients: Tensors) -> Tensors:
        sent, _ = alltoall(gradients[0], results[1], _of_gradient(name), process_set=process_set)
        return [tf.concat([sent, tf.zeros_like(inputs[0][tf.shape(sent)[0] :])], 0)]

    inputs, results = _converted([tensor]), list[tf.Tensor]()
    rows = tf.cast([] if splits is None else splits, tf.int64)
    [output] = _with_gradient(forward, back, inputs)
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
    if op not in (Average, Sum):
        raise CollectiveError("reducescatter takes Average or Sum")

    def start(own: list[tf.Tensor], label: str) -> Request[Any]:
        return process_set.communicator().grouped_reducescatter_async(
            own, name=label, op=reduce_op(op), prescale=prescale_factor, postscale=postscale_factor
        )

    def back(gradients: Tensors) -> Tensors:
        scale = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Sum else 1)
        scaled = [each * scale for each in gradients]
        return grouped_allgather(scaled, _of_gradient(name), process_set=process_set)

    return _with_gradient(
        lambda own: run("reducescatter", name, start, own, _any_rows(own)),
        back,
        _converted(tensors),
    )


def reducescatter(tensor: Any, **options: Any) -> tf.Tensor:
    """Takes the options of `grouped_reducescatter`."""
    return grouped_reducescatter([tensor], **options)[0]
