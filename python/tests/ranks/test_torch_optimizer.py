"""Checks that what works with a plain optimizer in one process also works with a wrapped one.

Most loops take enough steps for the optimizer to start reducing during the backward pass.
"""

import copy
import io
import math
import pickle
import threading
import warnings

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from torch_optimizer_support import (
    ALONE,
    RANK,
    SHARED,
    SIZE,
    STEPS,
    assert_equal_on_all_ranks,
    assert_like_one_process,
    batch,
    loss_of,
    network,
    settled,
    sgd,
    train,
    warning_filters,
)

import hvcore.torch as hvd
from hvcore.torch.optimizer import DistributedOptimizer

pytestmark = warning_filters


@pytest.mark.parametrize("groups", [None, 2])
def test_gradients_are_reduced_before_the_step(groups):
    model, optimizer = settled(groups=groups)
    whole = copy.deepcopy(model)
    loss_of(model, SHARED, 9).backward()
    loss_of(whole, ALONE, 9).backward()
    for _ in range(2):  # The second barrier cannot overtake the calls that precede the first.
        hvd.barrier()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])
    optimizer.step()


def test_a_parameter_that_no_rank_uses_is_left_alone():
    model, optimizer = settled()
    before = model[0].weight.clone()
    model[2].weight.sum().backward()
    optimizer.step()
    assert model[0].weight.grad is None
    assert torch.equal(model[0].weight, before)


def test_parameters_are_matched_by_name_and_may_be_frozen_on_some_ranks():
    weights = nn.ParameterDict({name: nn.Parameter(torch.zeros(1)) for name in "ab"})
    order = list(weights.values())[:: -1 if RANK else 1]
    optimizer = DistributedOptimizer(optim.SGD(order, 1), weights.items(), op=hvd.Sum)
    for step in STEPS:
        weights["b"].requires_grad_(step % SIZE == RANK)
        optimizer.zero_grad()
        (weights["a"] + 10 * weights["b"]).backward()
        optimizer.step()
    assert (weights["a"].item(), weights["b"].item()) == (-5 * SIZE, -50)


def test_assigned_gradients_of_any_kind():
    weight = nn.Parameter(torch.zeros(2, 2, dtype=torch.complex128))
    optimizer = DistributedOptimizer(optim.SGD([weight], 1), op=hvd.Sum)
    own = torch.eye(2, dtype=weight.dtype) * (1 + 2j)
    for gradient in own.clone(), own.to_sparse(1 + RANK % 2):
        weight.grad = gradient
        optimizer.step()
    weight.grad = own.clone().conj()
    optimizer.step()
    assert_close(weight.detach(), -SIZE * (2 * own + own.conj()))


def test_sparse_as_dense_serves_an_optimizer_that_needs_dense_gradients():
    def run(job):
        torch.manual_seed(0)
        table = nn.Embedding(6, 2, sparse=job is SHARED).double()
        optimizer = job.wrap(optim.Adam(table.parameters(), 0.1), sparse_as_dense=True)
        for step in STEPS:
            optimizer.zero_grad()
            table(torch.arange(6)[job.rows] % (step + 1)).square().mean().backward()
            optimizer.step()
        return table

    assert_like_one_process(run)


def test_ranks_that_have_joined_count_as_unused():
    dense, unused = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1))
    table = nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False, sparse=True)
    plain = optim.SGD([{"params": [dense, table.weight]}, {"params": unused, "weight_decay": 1}], 1)
    optimizer = DistributedOptimizer(plain)
    for last in 0, SIZE - 1:  # In the second epoch, the rank that goes on has taken fewer steps.
        for _ in range(4 if last == RANK else 1):
            optimizer.zero_grad()
            (SIZE * (dense + table(torch.tensor(0)))).backward()
            optimizer.step()
        assert hvd.join() == last
    assert_close([dense.item(), table.weight.item(), unused.item()], [-2 * SIZE - 6.0] * 2 + [1.0])


@pytest.mark.parametrize("clear", ["optimizer", "optimizer in place", "model", "model in place"])
@pytest.mark.parametrize("passes", [1, 2])
def test_a_gan(clear, passes):
    def run(job):
        generator, critic = network(4), network()
        optimizers = {each: job.wrap(sgd(each)) for each in (generator, critic)}

        def take_step(model, *losses):
            (model if "model" in clear else optimizers[model]).zero_grad("place" not in clear)
            for each in losses:
                each.backward()
            optimizers[model].step()

        for step in STEPS:
            fake = generator(batch(job, 10 + step))
            losses = loss_of(critic, job, step), critic(fake.detach()).square().mean()
            take_step(critic, *(losses if passes == 2 else [sum(losses)]))
            take_step(generator, (critic(fake) - 1).square().mean())
        return nn.ModuleList([generator, critic])

    assert_like_one_process(run)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_that_is_being_reduced_may_be_discarded(set_to_none):
    def run(job):
        model = network()
        optimizer = job.wrap(sgd(model), groups=2)
        train(model, optimizer, job)
        for step in range(2):
            optimizer.zero_grad(set_to_none)
            loss_of(model, job, step).backward()
        optimizer.step()
        train(model, optimizer, job)
        optimizer.zero_grad()
        loss_of(model, job, 0).backward()
        model[0].bias.grad = None
        optimizer.step()
        return model

    assert_like_one_process(run)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_passes_that_make_a_graph_add_up():
    def run(job):
        model = network()
        optimizer = job.wrap(sgd(model), backward_passes_per_step=2)
        for step in STEPS:
            optimizer.zero_grad()
            for index in range(2):
                loss_of(model, job, step + index).backward(create_graph=True)
            optimizer.step()
        return model

    assert_like_one_process(run)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_optimizers_may_share_parameters(op):
    def run(job):
        model, scale = network(), SIZE if job is ALONE and op == hvd.Sum else 1
        first = job.wrap(optim.Adam(model.parameters(), 0.05), op=op)
        steps = [[first]] * 3
        for step in range(9):
            if step == 3:
                second = job.wrap(sgd(model), op=op)
                steps += [[second]] * 3 + [[first, second], [first], [second, first]]
            model.zero_grad()
            (scale * loss_of(model, job, step)).backward()
            for each in steps[step]:
                each.step()
        return model

    assert_like_one_process(run)


def test_wrapping_again_replaces_the_options():
    def run(job):
        model = network()
        inner = job.wrap(sgd(model), op=hvd.Sum)
        scheduler = optim.lr_scheduler.StepLR(inner, 1, 0.5)
        optimizer = job.wrap(inner)
        train(model, optimizer, job)
        scheduler.step()
        return train(model, optimizer, job)

    assert_like_one_process(run)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_goes_on_training_beside_the_original(duplicate):
    def run(job):
        model = network()
        optimizer = job.wrap(sgd(model), groups=2, compression=hvd.Compression.int8)
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        train(model, optimizer, job)
        if RANK == 0:
            duplicate(optimizer)
        twin, twins_optimizer, twins_scheduler = duplicate((model, optimizer, scheduler))
        assert isinstance(twins_optimizer, optim.SGD)
        assert twins_scheduler.optimizer is twins_optimizer
        for step in STEPS:
            for each in optimizer, twins_optimizer:
                each.zero_grad()
            (loss_of(model, job, step) + loss_of(twin, job, step + 1)).backward()
            for each in optimizer, twins_optimizer:
                each.step()
        return nn.ModuleList([model, twin])

    assert_like_one_process(run)


@pytest.mark.parametrize("loads", ["plain", "wrapped"])
def test_an_earlier_scheduler_and_a_held_group_survive_loading_on_one_rank(loads):
    def run(job):
        model = network()
        plain = sgd(model)
        scheduler, group = optim.lr_scheduler.StepLR(plain, 1, 0.5), plain.param_groups[0]
        optimizer = job.wrap(plain)
        for step in STEPS:
            train(model, optimizer, job, [step])
            if job is SHARED and RANK == 0:
                saved = copy.deepcopy(optimizer.state_dict())
                optimizer.state.clear()
                (plain if loads == "plain" else optimizer).load_state_dict(saved)
            scheduler.step()
            group["momentum"] /= 2
        return model

    assert_like_one_process(run)


def test_step_hooks_run_once_on_reduced_gradients_and_arguments_are_passed_on():
    class Scaled(optim.Optimizer):
        def step(self, closure=None, *, rate):
            weight.data -= rate * weight.grad
            return "result"

    weight, seen = nn.Parameter(torch.zeros(1)), []
    plain = Scaled([weight], {})
    plain.register_step_pre_hook(lambda *_: seen.append(weight.grad.item()))
    optimizer = DistributedOptimizer(plain, op=hvd.Sum)
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.item()))
    weight.backward()
    assert optimizer.step(rate=2) == "result"
    assert seen == [SIZE, -2 * SIZE]


@pytest.mark.parametrize(
    ("op", "convert"), [(hvd.Average, torch.clone), (hvd.Sum, torch.Tensor.item)]
)
def test_a_line_search(op, convert):
    def run(job):
        model, scale = network(), SIZE if job is ALONE and op == hvd.Sum else 1
        plain = optim.LBFGS(model.parameters(), max_iter=6, line_search_fn="strong_wolfe")
        optimizer = job.wrap(plain, op=op)

        def closure():
            optimizer.zero_grad()
            loss = scale * loss_of(model, job, 0)
            loss.backward()
            return convert(loss.detach())

        wanted = (SIZE if op == hvd.Sum else 1) * loss_of(model, ALONE, 0).item()
        assert float(optimizer.step(closure=closure)) == pytest.approx(wanted)
        return model

    assert_like_one_process(run, 1e-7)


@pytest.mark.parametrize("loop", ["plain", "fused", "clipped", "synchronized"])
def test_a_grad_scaler_with_an_overflow_on_one_rank(loop):
    def run(job):
        model, scaler = network(dtype=torch.float32), torch.amp.GradScaler("cpu", init_scale=64)
        optimizer = job.wrap(optim.SGD(model.parameters(), 0.1, fused=loop == "fused"))
        for step in STEPS:
            model.zero_grad()
            overflows = step in (1, 3) and (job is ALONE or RANK == 1)
            scaler.scale(loss_of(model, job, step) * (math.inf if overflows else 1)).backward()
            if loop == "synchronized" and job is SHARED:
                optimizer.synchronize()
            if loop in ("clipped", "synchronized"):
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if loop == "synchronized" and job is SHARED:
                with optimizer.skip_synchronize():
                    scaler.step(optimizer)
            else:
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 16
        return model

    assert_like_one_process(run, 1e-6)


def test_adasum_with_an_overflow_on_one_rank_and_other_kinds_of_parameters():
    weight, unused = nn.Parameter(torch.zeros(SIZE)), nn.Parameter(torch.ones(1))
    optimizer = DistributedOptimizer(optim.SGD([weight, unused], 1), op=hvd.Adasum)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    unused.requires_grad_(RANK == 0)
    for factor in math.inf if RANK == 1 else 1, 1:
        optimizer.zero_grad()
        scaler.scale(factor * weight[RANK]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), unused.item(), scaler.get_scale()) == ([-1] * SIZE, 1, 32)

    waves = nn.Parameter(torch.zeros(SIZE, dtype=torch.complex64))
    optimizer = pickle.loads(
        pickle.dumps(DistributedOptimizer(optim.SGD([waves], 1), op=hvd.Adasum))
    )
    (waves,) = optimizer.param_groups[0]["params"]
    waves[RANK].imag.backward()
    optimizer.step()
    assert waves.tolist() == [-1j] * SIZE


def test_a_rank_outside_the_process_set_steps_alone_with_adasum():
    last = hvd.add_process_set(range(1, SIZE))
    weight = nn.Parameter(torch.zeros(SIZE))
    optimizer = DistributedOptimizer(optim.SGD([weight], 1), op=hvd.Adasum, process_set=last)
    weight[RANK].backward()
    optimizer.step()
    assert weight.tolist() == [-((rank > 0) == (RANK > 0)) for rank in range(SIZE)]
    hvd.remove_process_set(last)


def test_threads_may_step_at_the_same_time():
    models = [network(), network()]
    optimizers = [DistributedOptimizer(sgd(each)) for each in models]
    pairs = zip(models, optimizers, strict=True)
    threads = [threading.Thread(target=train, args=(*pair, SHARED)) for pair in pairs]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    whole = network()
    train(whole, sgd(whole), ALONE)
    assert_close([each.state_dict() for each in models], [whole.state_dict()] * 2)


def test_horovods_attributes():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = DistributedOptimizer(optim.SGD([weight], 1), gradient_predivide_factor=2.0)
    assert (optimizer.op, optimizer.process_set) == (hvd.Average, hvd.global_process_set)
    assert (optimizer.gradient_predivide_factor, optimizer.sparse_as_dense) == (2.0, False)
    for passes in 1, 1, 1, 3, 2:
        optimizer.backward_passes_per_step = passes
        optimizer.zero_grad()
        for _ in range(optimizer.backward_passes_per_step):
            weight.backward()
        optimizer.step()
    assert weight.item() == -8


def test_a_step_after_synchronize_warns_and_does_not_sum_twice():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = DistributedOptimizer(optim.SGD([weight], 1), op=hvd.Sum)
    weight.backward()
    optimizer.synchronize()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step()
    (warning,) = caught
    text = "optimizer.step() called without optimizer.skip_synchronize()"
    assert (str(warning.message).startswith(text), warning.filename) == (True, __file__)
    assert weight.item() == -SIZE


def test_training_goes_on_after_a_join_that_follows_a_backward_pass():
    model, reference = network(), network()
    optimizer, plain = DistributedOptimizer(sgd(model)), sgd(reference)
    train(model, optimizer, SHARED)
    if RANK == 0:
        optimizer.zero_grad()
        loss_of(model, SHARED, 0).backward()
    hvd.join()
    train(model, optimizer, SHARED)
    train(reference, plain, ALONE, [*STEPS, *STEPS])
    assert_close(model.state_dict(), reference.state_dict())


def test_join_gives_every_rank_the_weights_and_the_momentum_of_the_last():
    model = network()
    optimizer = DistributedOptimizer(sgd(model))
    train(model, optimizer, SHARED, range(4 if RANK == 1 else 2))
    expected = copy.deepcopy(model.state_dict())
    hvd.join()
    if RANK == 1:
        assert_close(model.state_dict(), expected)
    assert_equal_on_all_ranks(train(model, optimizer, SHARED))
