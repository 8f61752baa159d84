"""Trains a model with each of PyTorch's kinds of parallelism, and compares it with one process.

usage: torch_distributed_training.py BACKEND DIRECTORY

It imports only PyTorch. It needs two or four ranks, and a directory that all of them see.
"""

import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

# Four ranks cannot share the width evenly, so FSDP pads its shards.
BLOCKS, WIDTH, HIDDEN, BATCH = 4, 22, 64, 16
STEPS = range(4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Experts(nn.Sequential):
    def forward(self, x, chosen):
        return self[chosen](x)


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block() for _ in range(BLOCKS)))


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batch(step):
    """Returns the inputs and the targets."""
    return torch.randn(2, BATCH, WIDTH, generator=torch.Generator().manual_seed(step))


def share_of_batch(step, rank):
    return batch(step).chunk(dist.get_world_size(), dim=1)[rank]


def on_whole_batch(model, step):
    x, y = batch(step)
    mse_loss(model(x), y).backward()


def on_own_share(model, step):
    x, y = share_of_batch(step, dist.get_rank())
    mse_loss(model(x), y).backward()


def train(model, compute_gradients, optimizer=None, steps=STEPS):
    optimizer = optimizer or new_optimizer(model)
    for step in steps:
        optimizer.zero_grad()
        compute_gradients(model, step)
        optimizer.step()
    return model


def trained_alone():
    return train(new_model(), on_whole_batch)


def weights(model):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole])


def assert_same(model, wanted):
    torch.testing.assert_close(weights(model), weights(wanted), rtol=0, atol=1e-10)


def new_mesh(**extents):
    extents = extents or {"all": dist.get_world_size()}
    mesh = init_device_mesh("cpu", tuple(extents.values()), mesh_dim_names=tuple(extents))
    assert {dist.get_backend(group) for group in mesh.get_all_groups()} == {dist.get_backend()}
    return mesh


def fully_sharded(model, mesh):
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model):
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    return parallelize_module(model, new_mesh(), plan)


def ddp():
    # The ranks start with different weights, and each step has several buckets.
    model = DistributedDataParallel(new_model(seed=dist.get_rank()), bucket_cap_mb=0.02)
    assert_same(train(model, on_own_share), trained_alone())


def ddp_with_unused_parameters():
    def loss(model, step, rank):
        x, y = share_of_batch(step, rank)
        return mse_loss(model(x, (step + rank) % (BLOCKS - 1)), y)  # No rank uses the last block.

    def on_own_expert(model, step):
        loss(model, step, dist.get_rank()).backward()

    def on_all_experts(model, step):
        losses = [loss(model, step, rank) for rank in range(dist.get_world_size())]
        torch.stack(losses).mean().backward()

    model = DistributedDataParallel(Experts(*new_model()), find_unused_parameters=True)
    assert_same(train(model, on_own_expert), train(Experts(*new_model()), on_all_experts))


def ddp_with_power_sgd():
    """The compression is linear, so it gives the same result on the whole batch in one process.

    The model has several buckets, whose callbacks must start their calls in one order.
    """

    def compressing(group):
        model = DistributedDataParallel(new_model(), process_group=group, bucket_cap_mb=1e-4)
        state = PowerSGDState(group, matrix_approximation_rank=2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook)
        return model

    alone, _ = dist.new_subgroups(1)
    model = train(compressing(dist.group.WORLD), on_own_share)
    assert_same(model, train(compressing(alone), on_whole_batch))
    assert not torch.allclose(weights(model), weights(trained_alone())), "nothing was compressed"


def fsdp():
    assert_same(train(fully_sharded(new_model(), new_mesh()), on_own_share), trained_alone())


def hsdp():
    mesh = new_mesh(replicas=2, shards=dist.get_world_size() // 2)
    assert_same(train(fully_sharded(new_model(), mesh), on_own_share), trained_alone())


def tensor_parallelism():
    # The weights of rank 0 are scattered, and replace those of the other ranks.
    model = tensor_parallel(new_model(seed=dist.get_rank()))
    assert_same(train(model, on_whole_batch), trained_alone())


def pipeline():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own_blocks = slice(rank * BLOCKS // ranks, (rank + 1) * BLOCKS // ranks)
    model = new_model()[own_blocks]
    stage = PipelineStage(model, rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=8, loss_fn=mse_loss)

    def on_microbatches(_, step):
        x, y = batch(step)
        schedule.step(*([x] if stage.is_first else []), target=y if stage.is_last else None)

    assert_same(train(model, on_microbatches), trained_alone()[own_blocks])


def checkpoints():
    """Training resumes from the checkpoint of a sharded model, with the same or other shards."""

    def state_of(model, optimizer):
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    def resume(model, compute_gradients, path):
        optimizer = new_optimizer(model)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_same(train(model, compute_gradients, optimizer, STEPS[2:]), trained_alone())

    model = fully_sharded(new_model(), new_mesh())
    optimizer = new_optimizer(model)
    train(model, on_own_share, optimizer, STEPS[:2])
    saved, saved_in_background = Path(sys.argv[2], "saved"), Path(sys.argv[2], "background")
    dcp.save(state_of(model, optimizer), checkpoint_id=saved)
    dcp.async_save(state_of(model, optimizer), checkpoint_id=saved_in_background).result()

    resume(fully_sharded(new_model(seed=1), new_mesh()), on_own_share, saved)
    resume(tensor_parallel(new_model(seed=1)), on_whole_batch, saved)
    resume(new_model(seed=1), on_whole_batch, saved_in_background)


def main():
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    dist.init_process_group(sys.argv[1], timeout=timedelta(seconds=120))
    ddp()
    ddp_with_unused_parameters()
    ddp_with_power_sgd()
    fsdp()
    hsdp()
    tensor_parallelism()
    pipeline()
    checkpoints()
    print(f"<rank {dist.get_rank()} on {socket.gethostname()} matches>", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
