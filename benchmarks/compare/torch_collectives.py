"""The collectives that torch_backend.py measures, on tensors of float. The root is rank 0.

As in nccl-tests, the size of a call is that of its larger side: the input or the output.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from torch_work import Trial, Work

ALL_REDUCE_SIZES = [8, 1 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20, 32 << 20]
OTHER_SIZES = [8, 256 << 10, 16 << 20]


class Source(NamedTuple):
    """Names an input of a call: the one with that index on that rank."""

    rank: int
    position: int

    def value(self, number: int) -> int:
        return number + self.rank * dist.get_world_size() + self.position


class Call(NamedTuple):
    function: Callable[..., dist.Work | None]  # It still takes `group` and `async_op`.
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor]
    sources: list[list[Source]]  # Each output must be the sum of its sources.


def on_every_rank(position: int) -> list[Source]:
    return [Source(rank, position) for rank in range(dist.get_world_size())]


def one_from_each_rank(position: int) -> list[list[Source]]:
    return [[source] for source in on_every_rank(position)]


def new_block(count: int) -> torch.Tensor:
    """Returns a tensor for one rank's share of `count` elements."""
    return torch.zeros(max(count // dist.get_world_size(), 1))


def new_blocks(count: int) -> list[torch.Tensor]:
    return [new_block(count) for _ in range(dist.get_world_size())]


def new_single(count: int) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
    """Returns one tensor with a block for each rank, and views of those blocks."""
    single = torch.cat(new_blocks(count))
    return single, single.chunk(dist.get_world_size())


def all_reduce(count: int) -> Call:
    data = torch.zeros(count)
    return Call(partial(dist.all_reduce, data), [data], [data], [on_every_rank(0)])


def broadcast(count: int) -> Call:
    data = torch.zeros(count)
    return Call(partial(dist.broadcast, data, 0), [data], [data], [[Source(0, 0)]])


def reduce(count: int) -> Call:
    data = torch.zeros(count)
    outputs = [data] if dist.get_rank() == 0 else []
    return Call(partial(dist.reduce, data, 0), [data], outputs, [on_every_rank(0)] * len(outputs))


def all_gather(count: int) -> Call:
    own, outputs = new_block(count), new_blocks(count)
    return Call(partial(dist.all_gather, outputs, own), [own], outputs, one_from_each_rank(0))


def all_gather_single(count: int) -> Call:
    own, (output, blocks) = new_block(count), new_single(count)
    return Call(partial(dist.all_gather_single, output, own), [own], blocks, one_from_each_rank(0))


def reduce_scatter(count: int) -> Call:
    inputs, output = new_blocks(count), new_block(count)
    function = partial(dist.reduce_scatter, output, inputs)
    return Call(function, inputs, [output], [on_every_rank(dist.get_rank())])


def reduce_scatter_single(count: int) -> Call:
    (data, blocks), output = new_single(count), new_block(count)
    function = partial(dist.reduce_scatter_single, output, data)
    return Call(function, blocks, [output], [on_every_rank(dist.get_rank())])


def all_to_all(count: int) -> Call:
    inputs, outputs = new_blocks(count), new_blocks(count)
    function = partial(dist.all_to_all, outputs, inputs)
    return Call(function, inputs, outputs, one_from_each_rank(dist.get_rank()))


def all_to_all_single(count: int) -> Call:
    (data, inputs), (output, outputs) = new_single(count), new_single(count)
    function = partial(dist.all_to_all_single, output, data)
    return Call(function, inputs, outputs, one_from_each_rank(dist.get_rank()))


def gather(count: int) -> Call:
    own = new_block(count)
    if dist.get_rank() != 0:
        return Call(partial(dist.gather, own, None, 0), [own], [], [])
    outputs = new_blocks(count)
    return Call(partial(dist.gather, own, outputs, 0), [own], outputs, one_from_each_rank(0))


def scatter(count: int) -> Call:
    inputs, output = new_blocks(count) if dist.get_rank() == 0 else [], new_block(count)
    function = partial(dist.scatter, output, inputs or None, 0)
    return Call(function, inputs, [output], [[Source(0, dist.get_rank())]])


def send_recv(count: int) -> Call:
    """Each rank sends to the next. Blocking calls take turns, so two ranks make a round trip."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    following, previous = (rank + 1) % ranks, (rank - 1) % ranks
    sent, received = torch.zeros(count), torch.zeros(count)

    def function(group: dist.ProcessGroup, async_op: bool) -> dist.Work | None:
        if async_op:
            receiving = dist.irecv(received, previous, group)
            wait_for(dist.isend(sent, following, group))
            return receiving
        if rank == 0:
            dist.send(sent, following, group)
        dist.recv(received, previous, group)
        if rank != 0:
            dist.send(sent, following, group)
        return None

    return Call(function, [sent], [received], [[Source(previous, 0)]])


def barrier(_count: int) -> Call:
    return Call(dist.barrier, [], [], [])


COLLECTIVES = [
    all_reduce,
    broadcast,
    reduce,
    all_gather,
    all_gather_single,
    reduce_scatter,
    reduce_scatter_single,
    all_to_all,
    all_to_all_single,
    gather,
    scatter,
    send_recv,
]


def wait_for(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


def trial(
    collective: Callable[[int], Call], size: int, async_op: bool, group: dist.ProcessGroup
) -> Trial:
    function, inputs, outputs, sources = collective(size // 4)

    def prepare(number: int) -> None:
        for position, each in enumerate(inputs):
            each.fill_(Source(dist.get_rank(), position).value(number))

    def run() -> None:
        wait_for(function(group=group, async_op=async_op))

    def check(number: int) -> None:
        for output, terms in zip(outputs, sources, strict=True):
            wanted = sum(source.value(number) for source in terms)
            if any(extreme != wanted for extreme in torch.aminmax(output)):
                raise SystemExit(f"{collective.__name__} of {size} bytes gave a wrong result")

    return Trial(prepare, run, check)


def works(sizes: list[int] | None) -> Iterator[Work]:
    for async_op, suffix in [(False, ""), (True, ", async_op")]:
        for collective in COLLECTIVES:
            for size in sizes or (ALL_REDUCE_SIZES if collective is all_reduce else OTHER_SIZES):
                calls = min(max((16 << 20) // size, 2), 30)
                trial_on = partial(trial, collective, size, async_op)
                yield Work(collective.__name__ + suffix, str(size), calls, trial_on)
        yield Work(f"barrier{suffix}", "no data", 30, partial(trial, barrier, 0, async_op))
