"""Elastic training with TensorFlow, which goes on from its last commit when the ranks change."""

import functools
import importlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate

import tensorflow as tf

from .._errors import UsageError
from .._horovod import elastic
from .._horovod.elastic import (
    AnyState,
    Arguments,
    HostsUpdatedInterrupt,
    ObjectState,
    Result,
    State,
    is_newcomer,
    request_leave,
)
from ._graph import losses
from ._left_out import refuse
from ._variables import broadcast_variables, is_table, key_of, local_key, unwrapped

__all__ = [
    "HostsUpdatedInterrupt", "ObjectState", "State", "TensorFlowState", "is_newcomer",
    "request_leave", "run",
]  # fmt: skip


@contextmanager
def _raising_losses() -> Iterator[None]:
    """Replaces the error of a graph by hvcore's own error, if a rank was lost in that graph."""
    try:
        yield
    except tf.errors.OpError as error:
        if losses:
            raise losses[0] from error
        raise


def run(
    func: Callable[Concatenate[AnyState, Arguments], Result],
) -> Callable[Concatenate[AnyState, Arguments], Result]:
    """Decorates a training function, whose first argument is a `State`, to make it elastic.

    The result syncs the state and calls `func`. It calls `func` again when ranks have come or gone
    at a commit, and from the newest commit when a rank is lost, eagerly or in a `tf.function`.
    Every rank must call the result.
    """

    @functools.wraps(func)
    def train(state: AnyState, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _raising_losses():
            return func(state, *args, **kwargs)

    return elastic.run(train)


class TensorFlowState(ObjectState):
    """State that consists of a list of variables and of keyword arguments, which become attributes.

    The variables must exist, so build the model and the optimizer first.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **values: Any
    ) -> None:
        if session is not None:
            refuse("a session", "leave eager execution on, and pass no session")
        super().__init__(**values)
        self._copies: list[tuple[Any, tf.Tensor]] = []
        self.variables = [] if variables is None else list(variables)

    @property
    def variables(self) -> list[Any]:
        """The variables. Assigning a new list commits the values of those that are new."""
        return self._variables

    @variables.setter
    def variables(self, variables: list[Any]) -> None:
        self._variables = list(variables)
        saved = {id(variable): copy for variable, copy in self._copies}
        self._copies = [(each, saved.get(id(each), copy)) for each, copy in self._copy()]

    def _copy(self) -> list[tuple[Any, tf.Tensor]]:
        variables = [unwrapped(each) for each in self.variables if not is_table(each)]
        with tf.device("/CPU:0"):
            return [(each, tf.identity(each)) for each in variables]

    def save(self) -> None:
        if not tf.executing_eagerly():
            raise UsageError("a commit cannot be part of a tf.function; call it after the function")
        self._copies = self._copy()
        super().save()

    def restore(self) -> None:
        for variable, copy in self._copies:
            variable.assign(copy)
        super().restore()

    def _broadcast(self, root: int) -> None:
        broadcast_variables(self.variables, root)
        super()._broadcast(root)

    def _outline(self) -> dict[str, str | None]:
        forms = {f"variable {n}": key_of(each, False) for n, (each, _) in enumerate(self._copies)}
        return super()._outline() | forms

    def _keys_of_contents(self) -> set[Hashable]:
        return set(map(local_key, self.variables))

    def _export_commit(self) -> dict[str, Any]:
        return super()._export_commit() | {"variables": [copy for _, copy in self._copies]}

    def _import_commit(self, exported: dict[str, Any]) -> None:
        variables = [each for each, _ in self._copies]
        self._copies = list(zip(variables, exported["variables"], strict=True))
        super()._import_commit(exported)

    def on_reset(self) -> None:
        with _raising_losses():
            super().on_reset()


def __getattr__(name: str) -> Any:
    """Imports Keras only when a script uses the state for it."""
    if name == "TensorFlowKerasState":
        return importlib.import_module("._keras_state", __package__).TensorFlowKerasState
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
