"""Uses PyTorch's Gloo and the wheel's in one process, with the symbols of both made global.

Rank 0 loads PyTorch's first, and rank 1 the wheel's.
"""

import ctypes
import importlib
import os
import sys

rank = int(os.environ["HVCORE_RANK"])
order = ["torch", "hvcore._gloo"]
for name in order if rank == 0 else reversed(order):
    sys.setdlopenflags(os.RTLD_NOW | (os.RTLD_LOCAL if name == "torch" else os.RTLD_GLOBAL))
    importlib.import_module(name)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import hvcore  # noqa: E402

# TORCH_USE_RTLD_GLOBAL has made the symbols of PyTorch global.
assert hasattr(ctypes.CDLL(None), "_ZN4gloo9transport3tcp12CreateDeviceERKNS1_4attrE")


def check(allreduce):
    values = torch.arange(1 << 20) + rank
    allreduce(values)
    assert torch.equal(values, 2 * torch.arange(1 << 20) + 1)


dist.init_process_group("gloo", "tcp://10.0.0.1:29500", rank=rank, world_size=2)
with hvcore.Communicator() as comm:
    assert comm.backend == hvcore.Backend.SHM_AND_GLOO
    for allreduce in [dist.all_reduce, comm.allreduce] * 2:
        check(allreduce)
dist.destroy_process_group()

# PyTorch finds this backend through the wheel's entry point.
dist.init_process_group("hvcore", "tcp://10.0.0.1:29501", rank=rank, world_size=2)
check(dist.all_reduce)
dist.destroy_process_group()
print("checked")
