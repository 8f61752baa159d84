"""Elastic training with PyTorch, which goes on from its last commit when ranks are lost."""

import copy
import random
from collections.abc import Iterator, Sized
from typing import Any

import torch

from .._horovod.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from .._horovod.objects import broadcast_object
from .._horovod.world import rank, size
from ._state import broadcast_optimizer_state, broadcast_parameters

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Divides the samples that are left in an epoch among the current ranks.

    Some samples are repeated if that is needed to give all ranks the same number.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch, in which no sample has been processed yet."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Records that each rank has processed `batch_size` more samples."""
        self.processed_num += batch_size * size()

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Computes this rank's share of the remaining samples."""
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        left = order[self.processed_num :]
        padded = -(-len(left) // size()) * size()
        self.indices = [left[index % len(left)] for index in range(rank(), padded, size())]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


class TorchState(ObjectState):
    """The state of a model, an optimizer and any other values, which become attributes.

    A value that has `load_state_dict`, such as a module, an optimizer or a sampler, is restored in
    place. Any other value is replaced.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        given = {"model": model, "optimizer": optimizer, **kwargs}
        self._stateful = [name for name, each in given.items() if hasattr(each, "load_state_dict")]
        super().__init__(**{name: given[name] for name in given if name not in self._stateful})
        vars(self).update(given)
        self.save()

    def save(self) -> None:
        self._saved_dicts = {
            name: copy.deepcopy(getattr(self, name).state_dict()) for name in self._stateful
        }
        super().save()

    def restore(self) -> None:
        for name, saved in self._saved_dicts.items():
            getattr(self, name).load_state_dict(copy.deepcopy(saved))
        super().restore()

    def on_reset(self) -> None:
        for name in self._stateful:
            if isinstance(each := getattr(self, name), torch.nn.Module | torch.optim.Optimizer):
                each.zero_grad()
        super().on_reset()

    def sync(self) -> None:
        for name in self._stateful:
            each = getattr(self, name)
            if isinstance(each, torch.nn.Module):
                broadcast_parameters(each.state_dict(), 0)
            elif isinstance(each, torch.optim.Optimizer):
                broadcast_optimizer_state(each, 0)
            else:
                each.load_state_dict(broadcast_object(each.state_dict(), name=f"elastic.{name}"))
        super().sync()
