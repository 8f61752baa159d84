"""Checks that a wrapped optimizer refuses a step whose result would be wrong."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch_optimizer_support import (
    ALONE,
    RANK,
    SHARED,
    STEPS,
    assert_equal_on_all_ranks,
    assert_like_one_process,
    loss_of,
    network,
    settled,
    sgd,
    train,
    warning_filters,
)

import hvcore
from hvcore.torch.optimizer import DistributedOptimizer

pytestmark = warning_filters


def clip_on_one_rank(model, _):
    if RANK == 1:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def replace_a_gradient(model, _):
    model[0].bias.grad = model[0].bias.grad.sign()


def add_a_pass_on_one_rank(model, _):
    if RANK == 0:
        loss_of(model, SHARED, 1).backward()


def discard_on_one_rank(_, optimizer):
    if RANK == 0:
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        (clip_on_one_rank, ValueError, r"'0.bias' was changed.*call optimizer.synchronize\(\)"),
        (replace_a_gradient, ValueError, r"'0.bias' was changed"),
        (add_a_pass_on_one_rank, AssertionError, "raise backward_passes_per_step"),
        (discard_on_one_rank, ValueError, "discard it on all ranks"),
    ],
)
def test_all_ranks_refuse_a_step_that_cannot_be_right(mistake, error, advice):
    def run(job):
        if job is ALONE:
            model = network()
            return train(model, sgd(model), job)
        model, optimizer = settled()
        loss_of(model, job, 0).backward()
        mistake(model, optimizer)
        with pytest.raises(error, match=advice):
            optimizer.step()
        return train(model, optimizer, job, STEPS[2:])

    assert_like_one_process(run)


def test_clipping_without_synchronize_is_refused_in_the_first_step():
    model = network()
    optimizer = DistributedOptimizer(sgd(model))
    loss_of(model, SHARED, 0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    with pytest.raises(ValueError, match="synchronize"):
        optimizer.step()


def test_a_change_through_data_on_one_rank_is_refused_in_the_first_step():
    model = network()
    optimizer = DistributedOptimizer(sgd(model))
    loss_of(model, SHARED, 0).backward()
    if RANK == 1:
        model[0].weight.grad.data.clamp_(-1e-6, 1e-6)
    with pytest.raises(hvcore.UsageError, match="changed after backward"):
        optimizer.step()


def test_different_learning_rates_are_refused():
    model = network()
    optimizer = DistributedOptimizer(optim.SGD(model.parameters(), 0.1 if RANK else 0.2))
    with pytest.raises(hvcore.MismatchError, match=r"learning rates, and this one has \[0\.[12]"):
        train(model, optimizer, SHARED)


def test_different_loss_scales_are_refused():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2 if RANK else 4)
    optimizer = DistributedOptimizer(sgd(model))
    scaler.scale(loss_of(model, SHARED, 0)).backward()
    with pytest.raises(hvcore.MismatchError, match="loss scales"):
        scaler.step(optimizer)


def test_a_short_last_window_cannot_skip_its_reduction():
    model = network()
    optimizer = DistributedOptimizer(sgd(model), backward_passes_per_step=3)
    loss_of(model, SHARED, 0).backward()
    with pytest.raises(hvcore.UsageError, match="not been reduced"), optimizer.skip_synchronize():
        optimizer.step()


def test_a_step_on_this_ranks_own_gradients_is_refused():
    model = network()
    plain = sgd(model)
    optimizer = DistributedOptimizer(plain)
    loss_of(model, SHARED, 0).backward()
    refused = partial(pytest.raises, ValueError, match="have not been reduced")
    with refused():
        plain.step()
    with refused(), optimizer.skip_synchronize():
        optimizer.step()
    optimizer.synchronize()
    plain.step()
    assert_equal_on_all_ranks(model)


def test_an_optimizer_that_holds_another_works_only_through_step():
    class Outer(optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    def run(job):
        model = network()
        optimizer = job.wrap(Outer(sgd(model)))
        if job is SHARED:
            loss_of(model, job, 0).backward()
            with pytest.raises(ValueError, match="have not been reduced"):
                optimizer.inner.step()
        return train(model, optimizer, job)

    assert_like_one_process(run)


def test_an_optimizer_that_is_made_during_a_reduction_is_refused():
    model, first = settled()
    loss_of(model, SHARED, 0).backward()
    with pytest.raises(ValueError, match="before backward"):
        DistributedOptimizer(sgd(model)).step()
    first.synchronize()


@pytest.mark.parametrize("sizes", [(1, 1), (1, 2)])
def test_ranks_that_step_different_optimizers_get_an_error(sizes):
    lists = [[nn.Parameter(torch.zeros(1)) for _ in range(size)] for size in sizes]
    optimizers = [DistributedOptimizer(optim.SGD(each, 1)) for each in lists]
    with pytest.raises(hvcore.MismatchError, match="in the same order"):
        optimizers[RANK % 2].step()
