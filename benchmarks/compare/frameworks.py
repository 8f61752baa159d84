"""Measures allreduces from PyTorch, with each library that is named. The libraries take turns.

A launcher starts the ranks. The program prints a line for each work and library: their names, and
the median time of the slower rank in microseconds. It must run under Horovod's Python 3.9 too.
"""

import argparse
import importlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

Tensors = Mapping[str, torch.Tensor]
Allreduce = Callable[[Tensors], None]


def by_gloo(tensors: Tensors) -> None:
    for work in [dist.all_reduce(each, async_op=True) for each in tensors.values()]:
        work.wait()


def by_horovod_api(module: str) -> Allreduce:
    hvd = importlib.import_module(module)
    hvd.init()

    def allreduce(tensors: Tensors) -> None:
        handles = [hvd.allreduce_async_(each, name=n, op=hvd.Sum) for n, each in tensors.items()]
        for handle in handles:
            hvd.synchronize(handle)

    return allreduce


def by_numpy() -> Allreduce:
    """Uses hvcore's own interface, on NumPy's views of the tensors."""
    comm = importlib.import_module("hvcore").Communicator()

    def allreduce(tensors: Tensors) -> None:
        for request in [comm.allreduce_async(each.numpy(), name=n) for n, each in tensors.items()]:
            request.wait()

    return allreduce


def library(name: str) -> Allreduce:
    if name == "gloo":
        return by_gloo
    return by_numpy() if name == "hvcore.numpy" else by_horovod_api(name)


def time_turn(allreduce: Allreduce, tensors: Tensors, calls: int) -> list[float]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    times = []
    for call in range(calls + 1):
        for each in tensors.values():
            each.fill_(call + rank)
        allreduce({"barrier": torch.zeros(1)})
        start = time.perf_counter()
        allreduce(tensors)
        times.append(time.perf_counter() - start)
        wanted = call * ranks + ranks * (ranks - 1) // 2
        if not all(bool((each == wanted).all()) for each in tensors.values()):
            raise SystemExit("wrong sums")
    return times[1:]  # The first call only warms up.


def tensors_of(work: str, shapes: Path) -> Tensors:
    if work.isdigit():
        return {work: torch.empty(int(work) // 4)}
    lines = [line.split() for line in shapes.read_text().splitlines()]
    return {name: torch.empty([int(n) for n in extents]) for name, *extents in reversed(lines)}


def compare(libraries: Mapping[str, Allreduce], work: str, tensors: Tensors) -> None:
    size = sum(4 * each.numel() for each in tensors.values())
    calls = min(max((32 << 20) // size, 1), 40)
    times: dict[str, list[float]] = {name: [] for name in libraries}
    for _ in range(7 if size < 128 << 20 else 3):
        for name, allreduce in libraries.items():
            times[name] += time_turn(allreduce, tensors, calls)
    for name in libraries:
        slower = torch.tensor(times[name], dtype=torch.float64)
        dist.all_reduce(slower, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            print(f"{work}  {name}  {float(slower.median()) * 1e6}", flush=True)


def from_launcher(quantity: str) -> int:
    names = [f"{prefix}_{quantity}" for prefix in ("OMPI_COMM_WORLD", "PMI", "HVCORE")]
    return next(int(os.environ[name]) for name in names if name in os.environ)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", type=Path, help="a file with the output of the program `shapes`")
    parser.add_argument("store", help="a new file, through which the ranks find each other")
    known = ["gloo", "horovod.torch", "hvcore.torch", "hvcore.numpy"]
    parser.add_argument("libraries", nargs="+", choices=known)
    parser.add_argument("--interface", default="lo", help="for torch.distributed")
    parser.add_argument("--works", nargs="+", required=True, help="sizes in bytes, or ResNet-50")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = arguments.interface
    rank, ranks = from_launcher("RANK"), from_launcher("SIZE")
    dist.init_process_group("gloo", f"file://{arguments.store}", rank=rank, world_size=ranks)
    libraries = {name: library(name) for name in arguments.libraries}
    for work in arguments.works:
        compare(libraries, work, tensors_of(work, arguments.shapes))
    dist.destroy_process_group()  # Otherwise its threads can abort the process as Python exits.


if __name__ == "__main__":
    main()
