"""Horovod's callbacks for Keras's `fit`."""

from typing import Any

import keras
import numpy as np

from .._core import ReduceOp
from .._errors import UsageError
from .._horovod.world import ProcessSet, global_process_set, rank, size, world
from ..tensorflow import broadcast_variables

Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the model and the optimizer state of rank `root_rank`.

    It does so before the first step if the model is built, and otherwise after that step.
    """

    def __init__(
        self, root_rank: int, device: str = "", process_set: ProcessSet = global_process_set
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self._process_set = process_set
        self._is_done = False

    def on_train_begin(self, logs: Logs = None) -> None:
        self._is_done = False
        self._broadcast_once_built()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._broadcast_once_built()

    def _broadcast_once_built(self) -> None:
        if self._is_done or not self.model.built or not self._process_set.included():
            return
        optimizer = self.model.optimizer
        # If only the root has loaded a checkpoint, only its optimizer has variables yet.
        if not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        # Unlike `variables`, `weights` leaves out dropout's seeds, which should differ by rank.
        variables = [*self.model.weights, *optimizer.variables]
        broadcast_variables(variables, self.root_rank, self._process_set)
        self._is_done = True


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages an epoch's metrics over the ranks. Put it before the callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not logs:
            return
        requests = {
            metric: world().allreduce_async(
                np.array(value, np.float64), name=f"metric.{metric}", op=ReduceOp.AVERAGE
            )
            for metric, value in logs.items()
        }
        logs.update({metric: request.wait()[()] for metric, request in requests.items()})


class LearningRateWarmupCallback(keras.callbacks.Callback):
    """Raises the learning rate linearly, by batch, from `initial_lr / size()` to `initial_lr`.

    Keras's SGD includes the learning rate in its velocity. So with `momentum_correction`, the
    velocity is rescaled whenever the rate changes.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__()
        self.initial_lr = initial_lr
        self.warmup_epochs = warmup_epochs
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.verbose = verbose
        self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not self.steps_per_epoch:
            raise UsageError("the length of an epoch is unknown; give steps_per_epoch")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._epoch >= self.warmup_epochs or not self.steps_per_epoch:
            return
        done = min((self._epoch + (batch + 1) / self.steps_per_epoch) / self.warmup_epochs, 1)
        rate = self.initial_lr * (1 + done * (size() - 1)) / size()
        optimizer = self.model.optimizer
        previous = float(optimizer.learning_rate)
        optimizer.learning_rate = rate
        if self.momentum_correction and isinstance(optimizer, keras.optimizers.SGD) and previous:
            for velocity in getattr(optimizer, "momentums", None) or []:
                if velocity is not None:
                    velocity.assign(velocity * (rate / previous))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self.verbose and rank() == 0 and epoch < self.warmup_epochs <= epoch + 1:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self.initial_lr:g}.")
