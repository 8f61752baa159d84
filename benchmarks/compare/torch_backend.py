"""Measures a backend of torch.distributed beside Gloo. The two take turns, each with its own group.

A launcher starts the ranks. The program prints a line for each work, with the median time of the
slower rank on each backend, and the speed-up.
"""

import argparse
import os
import re
import time
from collections.abc import Iterator
from itertools import chain

import torch
import torch.distributed as dist

import torch_collectives
import torch_models
from frameworks import from_launcher
from torch_work import Trial, Work


def time_turn(trial: Trial, numbers: range) -> list[float]:
    times = []
    for number in numbers:
        trial.prepare(number)
        dist.barrier()  # Both backends start from the same barrier, so their skew is the same.
        start = time.perf_counter()
        trial.run()
        times.append(time.perf_counter() - start)
        trial.check(number)
    return times[1:]  # The first call only warms up.


def compare(work: Work, groups: list[dist.ProcessGroup], turns: int) -> list[float]:
    """Returns the time of `work` on each group, in microseconds."""
    trials = [work.trial_on(group) for group in groups]
    times: list[list[float]] = [[] for _ in groups]
    calls = work.calls_per_turn + 1
    for turn in range(turns):
        for trial, own in zip(trials, times, strict=True):
            own += time_turn(trial, range(turn * calls, (turn + 1) * calls))
    slower = torch.tensor(times, dtype=torch.float64)
    dist.all_reduce(slower, dist.ReduceOp.MAX)
    return [float(each.median()) * 1e6 for each in slower]


def lines_of(work: Work, own: float, peer: float) -> Iterator[str]:
    yield f"{work.name:<31}  {work.size:>18}  {own:>10.1f}  {peer:>10.1f}  {peer / own:>8.2f}"
    if work.tokens:
        own_rate, peer_rate = (work.tokens * 1e6 / each for each in (own, peer))
        yield f"#   {own_rate:.0f} tokens a second, against {peer_rate:.0f}"


def new_group(backend: str) -> dist.ProcessGroup:
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup)  # Every rank is a member.
    return group


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a new file, through which the ranks find each other")
    parser.add_argument("--backend", default="hvcore", help="the backend to set beside Gloo")
    parser.add_argument("--interface", default="lo", help="Gloo's network interface")
    parser.add_argument("--turns", type=int, default=5, help="for each work and backend")
    parser.add_argument("--only", default="", help="a regular expression for the names of works")
    parser.add_argument("--sizes", type=int, nargs="+", help="other sizes in bytes to measure")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = arguments.interface
    rank, ranks = from_launcher("RANK"), from_launcher("SIZE")
    store = f"file://{arguments.store}"
    dist.init_process_group(arguments.backend, store, rank=rank, world_size=ranks)
    groups = [new_group(arguments.backend), new_group("gloo")]
    if rank == 0:
        heads = f"{arguments.backend + ' us':>10}  {'gloo us':>10}  speed-up"
        print(f"{'# work':<31}  {'size':>18}  {heads}")
    for work in chain(torch_collectives.works(arguments.sizes), torch_models.works()):
        if re.search(arguments.only, work.name):
            own, peer = compare(work, groups, arguments.turns)
            if rank == 0:
                print(*lines_of(work, own, peer), sep="\n", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
