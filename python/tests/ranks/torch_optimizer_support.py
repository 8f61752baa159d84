"""Has the model and the training loop that the tests of DistributedOptimizer share."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import hvcore.torch as hvd
from hvcore.torch.optimizer import DistributedOptimizer

torch.set_num_threads(1)
hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
STEPS = range(5)
ALONE = SimpleNamespace(rows=slice(None), wrap=lambda optimizer, **_: optimizer)
SHARED = SimpleNamespace(rows=slice(RANK, None, SIZE), wrap=DistributedOptimizer)

warning_filters = pytest.mark.filterwarnings("error:.*lr_scheduler", "error:.*skip_synchronize")


def network(outputs=1, dtype=torch.float64):
    torch.manual_seed(outputs)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, outputs)).to(dtype)


def batch(job, step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(6, 4, generator=generator, dtype=torch.float64)[job.rows]


def loss_of(model, job, step):
    return (model(batch(job, step).to(model[0].weight.dtype)) - 1).square().mean()


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def train(model, optimizer, job, steps=STEPS):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, job, step).backward()
        optimizer.step()
    return model


def assert_equal_on_all_ranks(model):
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert hvd.allgather_object(weights) == [weights] * SIZE


def assert_like_one_process(run, tolerance=1e-9):
    got = run(SHARED)
    assert_equal_on_all_ranks(got)
    assert_close(got.state_dict(), run(ALONE).state_dict(), rtol=0, atol=tolerance)


def settled(**options):
    """Returns a model, and an optimizer that reduces its gradients during the backward pass."""
    model = network()
    optimizer = DistributedOptimizer(sgd(model), model.named_parameters(), **options)
    train(model, optimizer, SHARED, range(2))
    optimizer.zero_grad()
    return model, optimizer
