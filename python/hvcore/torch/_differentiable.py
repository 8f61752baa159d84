"""The blocking collectives with new outputs, through which gradients flow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._horovod.ops import Average, Sum, chosen_op
from .._horovod.world import ProcessSet, global_process_set, rank
from . import _handles as start
from ._compression import Compression, Compressor
from ._handles import synchronize

__all__ = [
    "allgather", "allreduce", "alltoall", "broadcast", "grouped_allgather", "grouped_allreduce",
    "grouped_reducescatter", "reducescatter",
]  # fmt: skip

Mapping = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Mapping, back: Mapping, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        return tuple(run(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        found = zip(ctx.back(gradients), wanted, strict=True)
        return None, None, *(each if is_wanted else None for each, is_wanted in found)


def _apply(
    run: Mapping,
    back: Mapping,
    tensors: Sequence[Tensor],
    compression: Compressor = Compression.none,
) -> list[Tensor]:
    pairs = [compression.compress(each) for each in tensors]
    inputs = [each for each, _ in pairs]
    is_tracked = torch.is_grad_enabled() and any(getattr(t, "requires_grad", 0) for t in inputs)
    outputs = _Collective.apply(run, back, *inputs) if is_tracked else run(inputs)
    return [
        compression.decompress(each, pair[1]) for each, pair in zip(outputs, pairs, strict=True)
    ]


def _of_gradient(name: str | None) -> str | None:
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
    rule = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    return _apply(
        lambda own: [synchronize(start.allreduce_async(own[0], None, name, *rule))],
        lambda back: [allreduce(back[0], None, _of_gradient(name), Compression.none, *rule)],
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
    rule = chosen_op(op, average), prescale_factor, postscale_factor, process_set
    return _apply(
        lambda own: synchronize(start.grouped_allreduce_async(own, None, name, *rule)),
        lambda back: grouped_allreduce(back, None, _of_gradient(name), Compression.none, *rule),
        tensors,
        compression,
    )


def _own_rows_of(tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> Mapping:
    """The gradient of an allgather of `tensors`."""
    shapes: list[Any] = [getattr(each, "shape", None) for each in tensors]  # Checked later.

    def back(gradients: Sequence[Tensor]) -> list[Tensor]:
        averages = grouped_allreduce(gradients, name=_of_gradient(name), process_set=process_set)
        rows = torch.tensor([[shape[0] for shape in shapes]])
        everyones = allgather(rows, _of_gradient(name), process_set)
        firsts = everyones[: process_set.rank()].sum(0).tolist()
        return [
            average.narrow(0, first, shape[0])
            for average, first, shape in zip(averages, firsts, shapes, strict=True)
        ]

    return back


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    return _apply(
        lambda own: [synchronize(start.allgather_async(own[0], name, process_set))],
        _own_rows_of([tensor], name, process_set),
        [tensor],
    )[0]


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    return _apply(
        lambda own: synchronize(start.grouped_allgather_async(own, name, process_set)),
        _own_rows_of(tensors, name, process_set),
        tensors,
    )


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    def back(gradients: Sequence[Tensor]) -> list[Tensor]:
        average = allreduce(gradients[0], name=_of_gradient(name), process_set=process_set)
        return [average if rank() == root_rank else torch.zeros_like(average)]

    return _apply(
        lambda own: [synchronize(start.broadcast_async(own[0], root_rank, name, process_set))],
        back,
        [tensor],
    )[0]


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the output; with `splits`, also how many rows came from each rank."""
    received: list[Tensor] = []

    def run(own: Sequence[Tensor]) -> list[Tensor]:
        output, counts = synchronize(start.alltoall_async(own[0], splits, name, process_set))
        received.append(counts)
        return [output]

    def back(gradients: Sequence[Tensor]) -> list[Tensor]:
        sent, _ = alltoall(gradients[0], received[0], _of_gradient(name), process_set)
        return [torch.cat([sent, sent.new_zeros(shape[0] - len(sent), *shape[1:])])]

    [output] = _apply(run, back, [tensor])
    shape = tensor.shape
    return output if splits is None else (output, received[0])


def _gathered(name: str | None, op: int, process_set: ProcessSet, factor: float) -> Mapping:
    """The gradient of a reducescatter."""

    def back(gradients: Sequence[Tensor]) -> list[Tensor]:
        scale = factor * (len(process_set.ranks) if op == Sum else 1)
        scaled = [each * scale for each in gradients]
        return grouped_allgather(scaled, _of_gradient(name), process_set)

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
    rule = op, process_set, prescale_factor, postscale_factor
    return _apply(
        lambda own: [synchronize(start.reducescatter_async(own[0], name, *rule))],
        _gathered(name, op, process_set, prescale_factor * postscale_factor),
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
    rule = op, process_set, prescale_factor, postscale_factor
    return _apply(
        lambda own: synchronize(start.grouped_reducescatter_async(own, name, *rule)),
        _gathered(name, op, process_set, prescale_factor * postscale_factor),
        tensors,
        compression,
    )
