"""Trains on Fashion-MNIST while ranks come and go.

usage: hvrun -np 2 --min-np 1 python train_torch_elastic.py

`train` can also be given to `hvcore.run`, to Ray's executor and to Spark.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import fashion_mnist as data
import torch
from torch import nn

import hvcore.torch as hvd

STEPS_PER_COMMIT = 10


def train(
    directory: Path | str = data.DIRECTORY,
    epochs: int = 3,
    samples: int = 60_000,
    after_step: Callable[[hvd.elastic.TorchState], object] | None = None,
) -> dict[str, Any]:
    """Runs on every rank, and returns the same report on each.

    The report has the test `accuracy`, the `sizes` that the job has had, and the `visits`, which
    are the fewest and the most times that any sample has been trained on.
    """
    hvd.init()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images, labels = map(torch.from_numpy, data.load(Path(directory), "train", samples))
    test_images, test_labels = map(torch.from_numpy, data.load(Path(directory), "t10k"))

    model = nn.Sequential(nn.Linear(784, 128), nn.Tanh(), nn.Linear(128, 10))
    sgd = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())
    sampler = hvd.elastic.ElasticSampler(labels)
    visits = torch.zeros(len(labels), dtype=torch.int16)
    state = hvd.elastic.TorchState(
        model, optimizer, sampler=sampler, epoch=0, step=0, visits=visits, sizes=[]
    )

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        state.visits += hvd.allgather(batch).bincount(minlength=len(labels))
        state.step += 1

    @hvd.elastic.run
    def train_remaining_epochs(state: hvd.elastic.TorchState) -> None:
        """Is called again whenever the ranks change."""
        state.sizes.append(hvd.size())
        own_batch = max(1, data.BATCH // hvd.size())
        while state.epoch < epochs:
            batches = torch.utils.data.BatchSampler(sampler, own_batch, drop_last=False)
            for index, batch in enumerate(batches):
                step(torch.tensor(batch))
                sampler.record_batch(index, len(batch))
                if after_step is not None:
                    after_step(state)
                if state.step % STEPS_PER_COMMIT == 0:
                    state.commit()
            state.epoch += 1
            sampler.set_epoch(state.epoch)

    train_remaining_epochs(state)
    return {
        "accuracy": (model(test_images).argmax(1) == test_labels).float().mean().item(),
        "sizes": state.sizes,
        "visits": (state.visits.min().item(), state.visits.max().item()),
    }


if __name__ == "__main__":
    options = data.parse_options(can_save=False)
    report = train(options.data, options.epochs, options.samples)
    if hvd.rank() == 0:
        print(f"test accuracy {report['accuracy']:.1%}, on {report['sizes']} ranks")
