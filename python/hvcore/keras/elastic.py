"""Elastic training with Keras, which goes on from its last commit when ranks are lost."""

from collections.abc import Hashable
from typing import Any

from .._horovod.elastic import HostsUpdatedInterrupt, ObjectState, State
from ._backend import backend
from ._broadcast import shared_variables
from ._distribution import distribution_of
from ._variables import build, innermost, is_built, optimizers_of, state_of, weights_of
from ._version import BACKEND, Callback, Logs

__all__ = [
    "CommitStateCallback", "HostsUpdatedInterrupt", "KerasState", "ObjectState", "State",
    "UpdateBatchStateCallback", "UpdateEpochStateCallback", "run",
]  # fmt: skip

run = backend.run


class KerasState(ObjectState):
    """State that consists of a model, its optimizer, and keyword arguments as attributes.

    The optimizer defaults to the model's, and is built for the model's trainable variables. If the
    model holds several optimizers, all are part of the state, and the script must build them.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model = model
        self._given_optimizer = optimizer
        self._saved_variables: dict[Hashable, tuple[Any, Any]] = {}
        self.save()

    @property
    def optimizer(self) -> Any:
        """The optimizer that was given, or else the model's."""
        if self._given_optimizer is None:
            return getattr(self.model, "optimizer", None)
        return self._given_optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._given_optimizer = optimizer

    def save(self) -> None:
        weights = weights_of(self.model)
        variables = [each for each in weights if backend.is_variable(each)]
        if BACKEND == "jax":
            # During an epoch, fit holds the values. A step that fails loses them, seeds included.
            self.model.state_sync()
            variables += self.model.non_trainable_variables
        for optimizer in self._built_optimizers():
            variables += state_of(optimizer, weights)
        for accumulator in self._accumulators():
            variables += [accumulator.count, *accumulator.own_state()]
        self._saved_variables = {
            backend.key(each): (each, backend.snapshot(each)) for each in variables
        }
        super().save()

    def restore(self) -> None:
        for accumulator in self._accumulators():
            for each in accumulator.own_state():  # Some may be younger than the commit.
                each.assign(backend.zeros_like(each))
        for variable, value in self._saved_variables.values():
            variable.assign(backend.snapshot(value))  # On JAX, the next step frees what it gets.
        super().restore()

    def sync(self) -> None:
        optimizers = self._built_optimizers()
        distributions = filter(None, map(distribution_of, optimizers))
        local = [variable for each in distributions for variable in each.local_variables]
        counts = [each.count for each in self._accumulators()]
        for group in [*shared_variables(self.model, optimizers, local), counts]:
            backend.broadcast_variables(group, 0)
        super().sync()

    def reset(self) -> None:
        """Makes `fit` trace its step again, because a graph can depend on the number of ranks."""
        self.model.train_function = None

    def _optimizers(self) -> list[Any]:
        held = optimizers_of(self.model)
        given = self._given_optimizer
        if given is None or any(innermost(each) is innermost(given) for each in held):
            return held
        return [given, *held]

    def _built_optimizers(self) -> list[Any]:
        optimizers = self._optimizers()
        # Of several optimizers, it is not known which variables each will get.
        if len(optimizers) == 1 and is_built(self.model) and weights_of(self.model):
            build(optimizers[0], self.model.trainable_variables)
        return optimizers

    def _accumulators(self) -> list[Any]:
        distributions = filter(None, map(distribution_of, self._optimizers()))
        return [each.accumulator for each in distributions if each.accumulator]


class CommitStateCallback(Callback):
    """Commits the state after every `batches_per_commit` batches, and after each epoch.

    Put it after the callbacks that update the state.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = batches_per_commit
        self._uncommitted = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._uncommitted = 0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._uncommitted += int(self.model.steps_per_execution or 1)
        if self._uncommitted >= self.batches_per_commit:
            self._uncommitted = 0
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(Callback):
    """Sets `state.batch` to the index of each batch that has ended, and to 0 after an epoch."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(Callback):
    """Counts the epochs that have ended in `state.epoch`, over all calls of `fit`."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
