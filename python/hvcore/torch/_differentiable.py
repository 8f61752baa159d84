"""The blocking collectives that return new tensors. Autograd can differentiate them.

Every rank of the process set must make each call, and run the backward pass through it if any does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._horovod.ops import Average, Sum, call_name, chosen_op
from .._horovod.world import ProcessSet, global_process_set, rank
from . import _async_movement as movement
from . import _async_reductions as reductions
from ._compression import Compression, Compressor, core_compression
from ._handles import synchronize

__all__ = [
    "allgather", "allreduce", "alltoall", "broadcast", "grouped_allgather", "grouped_allreduce",
    "grouped_reducescatter", "reducescatter",
]  # fmt: skip

Transform = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Transform, back: Transform, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        return tuple(run(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        found = zip(ctx.back(gradients), wanted, strict=True)
        return None, None, *(each if is_wanted else None for each, is_wanted in found)


def _apply(
    run: Transform,
    back: Transform,
    tensors: Sequence[Tensor],
    compression: Compressor = Compression.none,
) -> list[Tensor]:
    """Returns `run(tensors)`, with `back` as the function that computes its gradient."""
    pairs = [compression.compress(each) for each in tensors]
    inputs = [each for each, _ in pairs]
    is_tracked = torch.is_grad_enabled() and any(getattr(t, "requires_grad", 0) for t in inputs)
    outputs = _Collective.apply(run, back, *inputs) if is_tracked else run(inputs)
    return [
        compression.decompress(each, pair[1]) for each, pair in zip(outputs, pairs, strict=True)
    ]


def _gradient_name(name: str | None) -> str | None:
    return name and f"{name}.gradient"


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the reduction of `tensor` over all ranks. The default is the average."""
    reduction = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    call = call_name("allreduce", name), *reduction, core_compression(compression)
    return _apply(
        lambda own: synchronize(reductions.compressed_allreduce_async(own, *call)),
        lambda back: [allreduce(back[0], None, _gradient_name(name), Compression.none, *reduction)],
        [tensor],
        compression,
    )[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Returns the allreduce of each tensor, all in one call."""
    reduction = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    call = call_name("grouped_allreduce", name), *reduction, core_compression(compression)
    return _apply(
        lambda own: synchronize(reductions.compressed_allreduce_async(own, *call)),
        lambda back: grouped_allreduce(
            back, None, _gradient_name(name), Compression.none, *reduction
        ),
        tensors,
        compression,
    )


def _allgather_backward(
    tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
) -> Transform:
    """Returns an allgather's backward function, which keeps this rank's rows of the average."""
    # An argument that is not a tensor has no shape. The forward call rejects it.
    shapes: list[Any] = [getattr(each, "shape", None) for each in tensors]

    def back(gradients: Sequence[Tensor]) -> list[Tensor]:
        averages = grouped_allreduce(gradients, name=_gradient_name(name), process_set=process_set)
        rows = torch.tensor([[shape[0] for shape in shapes]])
        rows_by_rank = allgather(rows, _gradient_name(name), process_set)
        firsts = rows_by_rank[: process_set.rank()].sum(0).tolist()
        return [
            average.narrow(0, first, shape[0])
            for average, first, shape in zip(averages, firsts, shapes, strict=True)
        ]

    return back


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Returns the rows of all ranks, in rank order. Their number may differ between ranks."""
    return _apply(
        lambda own: [synchronize(movement.allgather_async(own[0], name, process_set))],
        _allgather_backward([tensor], name, process_set),
        [tensor],
    )[0]


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """Returns the allgather of each tensor, all in one call."""
    return _apply(
        lambda own: synchronize(movement.grouped_allgather_async(own, name, process_set)),
        _allgather_backward(tensors, name, process_set),
        tensors,
    )


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns a copy of the tensor of the rank whose global rank is `root_rank`."""

    def back(gradients: Sequence[Tensor]) -> list[Tensor]:
        average = allreduce(gradients[0], name=_gradient_name(name), process_set=process_set)
        return [average if rank() == root_rank else torch.zeros_like(average)]

    return _apply(
        lambda own: [synchronize(movement.broadcast_async(own[0], root_rank, name, process_set))],
        back,
        [tensor],
    )[0]


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to each rank r, or equal parts, and returns the rows received.

    With `splits`, it also returns the number of rows that came from each rank.
    """
    received: list[Tensor] = []

    def run(own: Sequence[Tensor]) -> list[Tensor]:
        output, counts = synchronize(movement.alltoall_async(own[0], splits, name, process_set))
        received.append(counts)
        return [output]

    def back(gradients: Sequence[Tensor]) -> list[Tensor]:
        sent, _ = alltoall(gradients[0], received[0], _gradient_name(name), process_set)
        return [torch.cat([sent, sent.new_zeros(shape[0] - len(sent), *shape[1:])])]

    [output] = _apply(run, back, [tensor])
    shape = tensor.shape
    return output if splits is None else (output, received[0])


def _reducescatter_backward(
    name: str | None, op: int, process_set: ProcessSet, factor: float
) -> Transform:
    """Returns the backward function of a reducescatter, which is a scaled allgather."""

    def back(gradients: Sequence[Tensor]) -> list[Tensor]:
        scale = factor * (len(process_set.ranks) if op == Sum else 1)
        scaled = [each * scale for each in gradients]
        return grouped_allgather(scaled, _gradient_name(name), process_set)

    return back


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces `tensor` over all ranks, and returns this rank's share of its rows."""
    reduction = op, process_set, prescale_factor, postscale_factor
    return _apply(
        lambda own: [synchronize(reductions.reducescatter_async(own[0], name, *reduction))],
        _reducescatter_backward(name, op, process_set, prescale_factor * postscale_factor),
        [tensor],
        compression,
    )[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Returns the reducescatter of each tensor, all in one call."""
    reduction = op, process_set, prescale_factor, postscale_factor
    return _apply(
        lambda own: synchronize(reductions.grouped_reducescatter_async(own, name, *reduction)),
        _reducescatter_backward(name, op, process_set, prescale_factor * postscale_factor),
        tensors,
        compression,
    )
