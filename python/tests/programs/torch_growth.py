"""One rank becomes two, and the result is that of plain PyTorch on the whole batch."""

import pytest
import torch
from gates import NAME, await_turn, let_in

import hvcore
import hvcore.torch as hvd
from hvcore._horovod import newcomer

INPUTS = torch.linspace(-1, 1, 12).reshape(6, 2)


def new_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)


def step(model, optimizer, scheduler, inputs):
    optimizer.zero_grad()
    (model(inputs) - 1).square().mean().backward()
    optimizer.step()
    scheduler.step()


hvd.init()
model, plain, scheduler = new_model(ord(NAME))
optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), 0)
hvd.broadcast_optimizer_state(optimizer, 0)
state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, step=0)


@hvd.elastic.run
def train(state):
    # Only the old rank has made such an optimizer before.
    weight = torch.nn.Parameter(torch.zeros(1))
    inner = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), op=hvd.Sum)
    weight.sum().backward()
    inner.step()
    assert weight.item() == -hvd.size()
    while state.step < 10:
        step(model, optimizer, scheduler, INPUTS[hvd.rank() :: hvd.size()])
        state.step += 1
        if state.step == 5:
            let_in("b")
            model(INPUTS).sum().backward()  # This leaves a reduction pending.
        state.commit()


if hvd.elastic.is_newcomer():
    before = dict(newcomer._skipped)
    teacher = torch.nn.Linear(1, 1)
    hvd.broadcast_parameters(teacher.state_dict(), 0)
    with pytest.raises(hvcore.UsageError, match=r"'weight'.*not in the elastic state"):
        train(state)
    newcomer._skipped = before
await_turn()
train(state)
alone = new_model(ord("a"))
for _ in range(10):
    step(*alone, INPUTS)
torch.testing.assert_close(model.state_dict(), alone[0].state_dict())
print("finished on", hvd.size())
