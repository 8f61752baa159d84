"""A small allreduce and a ResNet-50 step from PyTorch, through each library that is named.

usage: mpirun -n 2 python frameworks.py SHAPES_FILE STORE_FILE {horovod,gloo,hvcore,numpy}...
Libraries take turns. Prints a line for each work and library: their names, and the median time of
the slower rank in microseconds.
"""

import importlib
import os
import sys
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
    """hvcore's own interface, on NumPy's views of the tensors."""
    comm = importlib.import_module("hvcore").Communicator()

    def allreduce(tensors: Tensors) -> None:
        for request in [comm.allreduce_async(each.numpy(), name=n) for n, each in tensors.items()]:
            request.wait()

    return allreduce


def library(name: str) -> Allreduce:
    if name == "gloo":
        return by_gloo
    return by_numpy() if name == "numpy" else by_horovod_api(f"{name}.torch")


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
    return times[1:]  # The first only warms up.


def main(shapes: str, store: str, *names: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ["PMI_SIZE"])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    libraries = {name: library(name) for name in names}
    lines = [line.split() for line in Path(shapes).read_text().splitlines()]
    resnet = {name: torch.empty([int(n) for n in extents]) for name, *extents in reversed(lines)}
    for work, tensors, calls in [("8", {"x": torch.empty(2)}, 40), ("ResNet-50", resnet, 2)]:
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(7):
            for name, allreduce in libraries.items():
                times[name] += time_turn(allreduce, tensors, calls)
        for name in names:
            slower = torch.tensor(times[name], dtype=torch.float64)
            dist.all_reduce(slower, dist.ReduceOp.MAX)
            if rank == 0:
                print(f"{work} {name}  {float(slower.median()) * 1e6}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
