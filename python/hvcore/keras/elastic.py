"""Elastic training with Keras, which goes on from its last commit when the ranks change."""

from collections.abc import Hashable
from typing import Any

from .._horovod.elastic import HostsUpdatedInterrupt, ObjectState, State, is_newcomer, request_leave
from ._backend import backend
from ._broadcast import shared_variables
from ._distribution import distribution_of
from ._variables import build, innermost, is_built, optimizers_of, state_of, weights_of
from ._version import BACKEND, Callback, Logs

__all__ = [
    "CommitStateCallback", "HostsUpdatedInterrupt", "KerasState", "ObjectState", "State",
    "UpdateBatchStateCallback", "UpdateEpochStateCallback", "is_newcomer", "request_leave", "run",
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

    def reset(self) -> None:
        """Makes `fit` trace its step again, because a graph can depend on the number of ranks."""
        self.model.train_function = None

    def _shared_groups(self) -> list[list[Any]]:
        """Returns the variables that must be equal on all ranks."""
        optimizers = self._built_optimizers()
        distributions = filter(None, map(distribution_of, optimizers))
        local = [variable for each in distributions for variable in each.local_variables]
        counts = [each.count for each in self._accumulators()]
        return [*shared_variables(self.model, optimizers, local), counts]

    def _shared_variables(self) -> list[Any]:
        groups = self._shared_groups()
        return [each for group in groups for each in group if backend.is_variable(each)]

    def _broadcast(self, root: int) -> None:
        for group in self._shared_groups():
            backend.broadcast_variables(group, root)
        super()._broadcast(root)

    def _outline(self) -> dict[str, str | None]:
        forms = {
            f"variable {n}": f"{getattr(each.dtype, 'name', each.dtype)} {list(each.shape)}"
            for n, each in enumerate(self._shared_variables())
        }
        return super()._outline() | forms

    def _keys_of_contents(self) -> set[Hashable]:
        return set(map(backend.key, self._shared_variables()))

    def _export_commit(self) -> dict[str, Any]:
        saved = [self._saved_variables[backend.key(each)] for each in self._shared_variables()]
        return super()._export_commit() | {"variables": [value for _, value in saved]}

    def _import_commit(self, exported: dict[str, Any]) -> None:
        for each, value in zip(self._shared_variables(), exported["variables"], strict=True):
            self._saved_variables[backend.key(each)] = each, value
        super()._import_commit(exported)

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
