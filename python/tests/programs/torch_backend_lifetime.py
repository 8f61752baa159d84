"""Makes process groups one after another on one store, and then loses a rank."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hvcore

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), size, is_master=rank == 0)


def start(backend="hvcore", seconds=60):
    limit = timedelta(seconds=seconds)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)


# Each rank in turn starts alone, and leaves its keys in the store.
for starter in range(size):
    if rank == starter:
        with pytest.raises(hvcore.CollectiveTimeoutError, match=rf"rank\(s\) \[{1 - rank}\]"):
            start(seconds=0.1)
        store.set(f"has failed {starter}", "yes")
    store.wait([f"has failed {starter}"])

for backend in ("hvcore", "cpu:hvcore,cuda:gloo", "hvcore"):
    start(backend)
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "hvcore"
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == size
    dist.destroy_process_group()

start()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
loss = model(torch.ones(2)).sum()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
with pytest.raises(RuntimeError, match="rank 1"):
    loss.backward()
with pytest.raises(hvcore.PeerError, match="rank 1"):
    dist.barrier()
print("checked")
