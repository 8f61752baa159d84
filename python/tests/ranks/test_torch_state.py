"""Tests the broadcast of models and optimizers, and the elastic state that builds on it."""

import copy
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hvcore
import hvcore.torch as hvd
from hvcore.torch.elastic import state as handlers
from hvcore.torch.elastic.sampler import ElasticSampler
from hvcore.torch.functions import broadcast_optimizer_state, broadcast_parameters

torch.set_num_threads(1)
hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|deprecated)")


class Everything(nn.Module):
    """Holds one of each kind of entry, with values that depend on the seed."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
        self.extra = {"seed": seed, "history": torch.rand(seed + 1)}
        flat, triangle = torch.rand(6), torch.rand(3, 3).tril(seed)
        for name, buffer in {
            "complex": torch.rand(2, dtype=torch.cfloat),
            "conjugate": torch.rand(2, dtype=torch.cfloat).conj(),
            "float8": torch.rand(2).to(torch.float8_e4m3fn),
            "flags": torch.arange(3) == seed,
            "empty": torch.rand(0, 2),
            "expanded": torch.rand(2).expand(3, 2),
            "windows": torch.rand(5).unfold(0, 3, 1),
            "flat": flat,
            "part": flat[2:],
            "coo": triangle.to_sparse(),
            "csr": triangle.to_sparse_csr(),
            "int8": torch.quantize_per_tensor(triangle, 0.1 / (seed + 1), 0, torch.qint8),
        }.items():
            self.register_buffer(f"{name}_buffer", buffer)

    def get_extra_state(self):
        return copy.deepcopy(self.extra)

    def set_extra_state(self, state):
        self.extra = state

    def contents(self):
        def plain(tensor):
            return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).cdouble()

        held = [*self.parameters(), *self.buffers(), *self.quantized[0]._weight_bias()]
        return [*map(plain, held), self.extra]


@pytest.mark.parametrize(
    "broadcast",
    [
        lambda model: broadcast_parameters(model.state_dict(), 0),
        lambda model: broadcast_parameters(model, 0),
        lambda model: hvd.elastic.TorchState(model).sync(),
    ],
)
def test_every_kind_of_entry_reaches_the_module(broadcast):
    model, bystander = Everything(RANK), Everything(RANK)
    address = model.first.weight.data_ptr()
    broadcast(model)
    assert_close(model.contents(), Everything(0).contents(), rtol=0, atol=0)
    assert_close(bystander.contents(), Everything(RANK).contents(), rtol=0, atol=0)
    assert model.second.weight.data_ptr() == address


def test_every_kind_of_entry_is_restored():
    state = hvd.elastic.TorchState(Everything(0))
    for seed in (1, 2):
        source = Everything(seed) if RANK == 0 else state.model
        broadcast_parameters(source, 0)
        state.model.extra["seed"] = -1
        state.restore()
        assert_close(state.model.contents(), Everything(0).contents(), rtol=0, atol=0)


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_module_that_is_all_quantized(has_bias):
    def made(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2, has_bias)))

    model = made(RANK)
    if has_bias:
        broadcast_parameters(model.state_dict(), 1)
    else:
        with pytest.raises(hvcore.Error, match="pass the module itself"):
            broadcast_parameters(model.state_dict(), 1)
        broadcast_parameters(model, 1)
    assert_close(model(torch.ones(1, 2)), made(1)(torch.ones(1, 2)))


def test_a_module_that_is_all_sparse():
    model = nn.ParameterList([torch.ones(3, 3).tril(RANK).to_sparse()])
    broadcast_parameters(model.state_dict(), 1)
    assert_close(model[0].to_dense(), torch.ones(3, 3).tril(1))


def test_a_state_dict_without_a_module_is_updated_with_a_warning(recwarn):
    state = nn.Linear(1, 1).state_dict()
    state["epoch"] = RANK
    broadcast_parameters(state, 1)
    assert state["epoch"] == 1
    assert any("load_state_dict" in str(each.message) for each in recwarn) == (RANK != 1)


def test_plain_containers_and_a_process_set():
    inner, first, second = (torch.tensor(RANK + offset) for offset in (0, 10, 20))
    entries = {
        "nested": {"inner": inner},
        "text": "x" * RANK,
        "mkl": inner.float()[None].to_mkldnn(),
    }
    broadcast_parameters(dict(reversed(entries.items())) if RANK else entries, 0)
    broadcast_parameters(entries, 1)
    assert (inner, entries["text"], entries["mkl"].to_dense()) == (0, "x", 0)
    pairs = [("first", first), ("second", second)]
    last = hvd.add_process_set(range(1, SIZE))
    if last.included():
        broadcast_parameters(pairs[:: 1 if RANK == 1 else -1], SIZE - 1, last)
        assert (first, second) == (SIZE + 9, SIZE + 19)
    hvd.remove_process_set(last)


def test_lazy_modules():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    with pytest.raises(hvcore.Error, match=r"0\.weight.*forward pass"):
        broadcast_parameters(model.state_dict(), 0)
    state = hvd.elastic.TorchState(model)
    if RANK == 0:
        model(torch.rand(4, 3))
    state.sync()
    assert_close(model.state_dict(), hvd.broadcast_object(model.state_dict()))
    assert model(torch.rand(4, 3)).shape == (4, 2)


@pytest.mark.parametrize("root", [0, 1])
@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({}, "'b' is .*missing"),
        ({"b": torch.ones(2), "c": 1}, "'c' is .*missing"),
        ({"b": torch.ones(3)}, r"'b' is .*\[3\]"),
        ({"b": torch.ones(2).double()}, "'b' is .*float64"),
        ({"b": torch.ones(2).to_sparse()}, "'b' is .*sparse_coo"),
        ({"b": None}, "'b' is .*an object"),
        ({"b": torch.ones(2, device="meta")}, "'b' is on the meta device"),
    ],
)
def test_a_difference_is_an_error_on_every_rank(odd, text, root):
    entries = {"a": torch.tensor(RANK), **(odd if RANK == 1 else {"b": torch.ones(2)})}
    with pytest.raises(hvcore.Error, match=text):
        broadcast_parameters(entries, root)
    assert entries["a"] == RANK


def test_other_failures_reach_every_rank():
    with pytest.raises((TypeError, hvcore.MismatchError), match="pickle"):
        broadcast_parameters({"lock": threading.Lock()}, 0)
    first, second = torch.zeros(1), torch.ones(1)
    with pytest.raises(hvcore.MismatchError, match="tie them"):
        broadcast_parameters({"a": first, "b": first if RANK else second}, 0)
    with pytest.raises(hvcore.MismatchError, match="share memory"):
        broadcast_parameters([first.expand(2) if RANK else torch.arange(2.0)], 0)
    broadcast_parameters({"a": first, "b": second if RANK else first}, 0)
    assert second == (RANK == 0)
    with pytest.raises(hvcore.MismatchError, match="size of parameter group 0"):
        broadcast_optimizer_state(torch.optim.SGD([first, second][: RANK + 1], 1.0), 0)


def train(optimizer, steps):
    weight = optimizer.param_groups[0]["params"][0]

    def closure():
        optimizer.zero_grad()
        loss = (weight.float().flatten() - torch.arange(weight.numel())).pow(4).sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return weight


class Nested(torch.optim.Optimizer):
    """Has float32 state in nested objects, state of no parameter, and state outside `state`."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.steps = 0

    def step(self, closure):
        closure()
        [group] = self.param_groups
        [weight] = group["params"]
        fresh = {"parts": [SimpleNamespace(total=torch.full(weight.shape, 1 / 3))]}
        [part] = self.state[weight].setdefault("nested", fresh)["parts"]
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.steps += 1
        part.total += weight.grad / 7
        weight.data -= group["lr"] * part.total / (self.steps + self.state["calls"])

    def state_dict(self):
        return {**super().state_dict(), "steps": self.steps}

    def load_state_dict(self, state_dict):
        super().load_state_dict({**state_dict, "state": {}})
        self.steps = state_dict["steps"]


class Wrapping(torch.optim.Optimizer):
    """Shares its groups with an inner optimizer, whose state its own `state_dict` leaves out."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner = torch.optim.Adam(self.param_groups)

    def step(self, closure):
        self.inner.step(closure)


@pytest.mark.parametrize("steps_off_root", [0, 1])
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda p, lr: torch.optim.SGD(p, lr, momentum=0.9), torch.float),
        (lambda p, lr: torch.optim.AdamW(p, lr, fused=True), torch.float),
        (lambda p, lr: torch.optim.Adam(p, torch.tensor(lr)), torch.float),
        (lambda p, lr: torch.optim.NAdam(p, lr), torch.bfloat16),
        (lambda p, lr: torch.optim.LBFGS(p, 100 * lr, max_iter=3), torch.double),
        (Nested, torch.bfloat16),
        (Wrapping, torch.float),
    ],
)
def test_ranks_go_on_as_the_root_would(make, dtype, steps_off_root):
    def trained(rank):
        weight = torch.ones(1, 2, 2, 2, dtype=dtype)
        if dtype == torch.float:
            weight = weight.to(memory_format=torch.channels_last)
        optimizer = make([nn.Parameter(weight)], 1e-3 * (rank + 1))
        train(optimizer, 2 if rank == 1 else steps_off_root)
        return optimizer

    optimizer, roots = trained(RANK), trained(1)
    groups, [held] = optimizer.param_groups, optimizer.param_groups
    broadcast_parameters(held["params"], 1)
    broadcast_optimizer_state(optimizer, 1)
    assert optimizer.param_groups is groups
    for group in (held, roots.param_groups[0]):
        group["lr"] /= 2
    state = hvd.elastic.TorchState(nn.ParameterList(held["params"]), optimizer)
    wanted = train(roots, 2)
    for _ in range(3):
        assert torch.equal(train(optimizer, 2), wanted)
        state.restore()
    assert optimizer.param_groups[0] is held


@pytest.mark.parametrize("target", ["plain", "wrapped"])
def test_a_scheduler_of_the_plain_optimizer_keeps_its_effect(target):
    weight = nn.Parameter(torch.zeros(1))
    plain = torch.optim.SGD([weight], 1.0 + RANK)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
    wrapped = hvd.DistributedOptimizer(plain)
    broadcast_optimizer_state(plain if target == "plain" else wrapped, 0)
    for _ in range(3):
        wrapped.zero_grad()
        weight.sum().backward()
        wrapped.step()
        scheduler.step()
    assert weight.item() == -1.75


def test_sparse_state_and_state_that_the_root_lacks():
    table, unused = nn.Embedding(3, 1, sparse=True), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([table.weight, unused], 1.0, momentum=0.5)
    (table(torch.arange(RANK + 1)).mul(1).sum() + (unused if RANK else 0)).backward()
    optimizer.step()
    broadcast_optimizer_state(optimizer, 0)
    [state] = optimizer.state.values()
    assert state["momentum_buffer"].to_dense().flatten().tolist() == [1, 0, 0]


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("has_state", [False, True])
def test_optimizer_state_needs_little_extra_memory(has_state):
    """The tensors are so large that the allocator gives their memory back when they are freed."""
    elements = 9 * 2**20
    weights = [torch.empty(elements, dtype=torch.bfloat16) for _ in range(2)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1.0, momentum=0.5))
    hvd.broadcast_(torch.ones(elements), 0)  # This touches the communicator's own buffers.
    for weight in weights if RANK == 0 or has_state else []:
        optimizer.state[weight]["momentum_buffer"] = torch.full([elements], RANK + 1.0)
    held = [each["momentum_buffer"] for each in optimizer.state.values()]
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident_bytes("VmRSS")
    broadcast_optimizer_state(optimizer, 0)
    state_bytes = 2 * 4 * elements
    extra = resident_bytes("VmHWM") - before - (0 if held else state_bytes)
    assert extra < state_bytes / 10
    received = [each["momentum_buffer"] for each in optimizer.state.values()]
    assert [float(each[-1]) for each in received + held] == [1] * (2 + len(held))


def test_a_state_resumes_from_disk(tmp_path):
    directory = hvd.broadcast_object(tmp_path)

    def new_state(seed, model_class=Everything):
        optimizer = torch.optim.Adam([nn.Parameter(torch.ones(20_000))], 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        flat = torch.full([40_000], seed)
        state = hvd.elastic.TorchState(
            model_class(seed), optimizer, scheduler=scheduler, halves=flat.split(20_000)
        )
        state.write_commits_to(directory)
        state.sync()
        return state

    first = new_state(1)
    train(first.optimizer, 2)
    first.scheduler.step()
    first.commit()
    second = new_state(0)
    assert_close(second.model.contents(), Everything(1).contents(), rtol=0, atol=0)
    assert_close(second.optimizer.state_dict(), first.optimizer.state_dict())
    assert (second.scheduler.last_epoch, second.commit_count()) == (1, 1)
    assert second.halves[1].data_ptr() == second.halves[0].data_ptr() + 8 * 20_000
    assert second.halves[1].tolist() == [1] * 20_000
    with pytest.raises(hvcore.UsageError, match=r"of 'model' is .* in commit 1"):
        new_state(0, lambda seed: nn.Linear(1, 1))


def test_a_state_comes_from_the_rank_with_the_newest_commit():
    model = Everything(RANK)
    optimizer = torch.optim.SGD(model.parameters(), RANK + 1)
    sampler = ElasticSampler(range(4))
    sampler.set_epoch(RANK)
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, step=RANK)
    for _ in range(RANK):
        state.commit()
    state._sync_from(1)
    assert_close(model.contents(), Everything(1).contents(), rtol=0, atol=0)
    assert (optimizer.param_groups[0]["lr"], sampler.epoch) == (2, 1)
    assert (state.step, state.commit_count()) == (1, 1)


def test_a_sync_needs_at_most_one_extra_copy():
    elements = 9 * 2**20
    model = nn.ParameterList([torch.ones(elements)])
    for contents in [{"model": model}, {"tensor": torch.ones(elements)}]:
        state = hvd.elastic.TorchState(**contents)
        hvd.broadcast_(torch.ones(elements), 0)  # This touches the communicator's own buffers.
        contents.clear()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes("VmRSS")
        state.sync()
        assert resident_bytes("VmHWM") - before < 1.1 * 4 * elements


def test_assignment_saves_and_finds_a_handler():
    state = hvd.elastic.TorchState(nn.Linear(1, 1), scheduler=None, epoch=0)
    state.model = model = nn.Linear(2, 1)
    wanted = model.weight.clone()
    state.optimizer = optimizer = torch.optim.SGD(model.parameters(), 1.0)
    state.scheduler = scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state.epoch = 1
    train(optimizer, 1)
    scheduler.step()
    state.restore()
    assert (state.model, state.optimizer, state.scheduler) == (model, optimizer, scheduler)
    assert (state.epoch, scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (0, 0, 1)
    assert_close(model.weight, wanted)
    state.model = None
    state.sync()
    state.restore()
    assert state.model is None


def test_a_custom_handler():
    class SetHandler(handlers.StateHandler):
        def save(self):
            self.saved = set(self.value)

        def restore(self):
            self.value.intersection_update(self.saved)

        def sync(self):
            self.value.update(*hvd.allgather_object(self.value))

    registry = handlers.get_handler_registry()
    handlers.set_handler_registry([*registry, (set, SetHandler)])
    seen = {RANK}
    state = handlers.TorchState(seen=seen)
    handlers.set_handler_registry(registry)
    state.sync()
    seen.add(-1)
    state.restore()
    assert state.seen is seen and seen == set(range(SIZE))


def test_sampler():
    sampler = ElasticSampler(range(2 * SIZE + 1), shuffle=False)
    state = hvd.elastic.TorchState(sampler=sampler)
    if RANK == 0:
        sampler.record_batch(0, 1)
    state.sync()
    assert (sampler.rank, sampler.num_replicas) == (RANK, SIZE)
    assert (len(sampler), sampler.num_samples, sampler.total_size) == (2, 2, 2 * SIZE)
    assert sampler.remaining_indices == list(range(SIZE, 2 * SIZE + 1))
    assert list(sampler) == [SIZE + RANK, SIZE + RANK - 1 if RANK else 2 * SIZE]


def test_a_large_plain_tensor_can_be_resized_after_a_sync():
    state = hvd.elastic.ObjectState(history=torch.full((20_000,), float(RANK)))
    state.sync()
    assert not state.history.resize_(30_000)[:20_000].any()
