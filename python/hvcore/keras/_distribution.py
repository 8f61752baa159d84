"""What a distributed optimizer does between getting its gradients and applying them."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

from .._errors import UsageError
from .._horovod.ops import Average
from .._horovod.world import ProcessSet, global_process_set, stays_alone
from ._accumulation import Accumulator, Step
from ._backend import backend
from ._variables import build, innermost
from ._version import is_keras_3, scales_loss

ATTRIBUTE = "_hvcore_distribution"

ByKey = dict[Hashable, Any]
"""Holds something for each variable, under `backend.key(variable)`."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `DistributedOptimizer`."""

    compression: Any
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    op: int = Average
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True


def distribution_of(optimizer: Any) -> "Distribution | None":
    """Returns the state of a distributed optimizer, and None for a plain one."""
    settings = getattr(type(optimizer), "_hvcore_settings", None)
    if settings is None:
        return None
    # Keras would track an attribute that is set in the usual way, and save it.
    attributes = vars(innermost(optimizer))
    if ATTRIBUTE not in attributes:
        attributes[ATTRIBUTE] = Distribution(settings)
    distribution: Distribution = attributes[ATTRIBUTE]
    return distribution


class Distribution:
    """The state of a distributed optimizer, which a `LossScaleOptimizer` around it shares."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.registered_variables: list[Any] = []
        self.local_layers: list[Any] = []
        passes, averages = settings.backward_passes_per_step, settings.average_aggregated_gradients
        self.accumulator = Accumulator(passes, averages) if passes > 1 else None
        self._known: ByKey = {}
        self._is_applying = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Distribution, (self.settings,)  # A copy of an optimizer has other variables.

    @property
    def local_variables(self) -> list[Any]:
        """The variables whose gradients are not reduced."""
        weights = [each for layer in self.local_layers for each in layer.trainable_weights]
        return [*self.registered_variables, *weights]

    def note_variables(self, variables: Any) -> None:
        """Remembers the variables that the optimizer is first built for, in their order."""
        self._known = self._known or {backend.key(each): each for each in variables}

    def apply(self, optimizer: Any, gradients: list[Any], variables: list[Any], plain: Step) -> Any:
        """Reduces the gradients and calls `plain`, the step of the optimizer's own class."""
        if self._is_applying:  # One of the optimizer's methods has called another.
            return plain(gradients, variables)
        if len(gradients) != len(variables):
            raise UsageError(f"there are {len(gradients)} gradients for {len(variables)} variables")
        if not variables and not self._known:
            return plain(gradients, variables)
        self._is_applying = True
        try:
            update = functools.partial(self._update, optimizer, plain)
            if self.accumulator is None:
                return update(gradients, variables)
            build(optimizer, variables)  # A branch of a graph cannot make variables.
            self.accumulator.add(gradients, variables, update)
            return optimizer.iterations
        finally:
            self._is_applying = False

    def _update(
        self, optimizer: Any, plain: Step, gradients: list[Any], variables: list[Any]
    ) -> Any:
        process_set = self.settings.process_set
        if process_set.included() is False or stays_alone(process_set):
            return plain(gradients, variables)
        if self.local_variables and innermost(optimizer).global_clipnorm:
            raise UsageError(
                "with local variables, global_clipnorm would scale the gradients differently on "
                "each rank; use clipnorm or clipvalue"
            )
        if is_keras_3(optimizer):
            build(optimizer, variables)
        given = {backend.key(v): g for g, v in zip(gradients, variables, strict=True)}
        # A rank may leave out a variable for which only other ranks have a gradient.
        every = self._known | {backend.key(each): each for each in variables}

        def apply(results: ByKey) -> Any:
            kept = [key for key in every if key in given or results.get(key) is not None]
            return plain([results.get(key) for key in kept], [every[key] for key in kept])

        if not accumulates_alone(optimizer):
            return apply(self._reduced(optimizer, given, every, {}))

        def accumulate() -> None:
            # With zeros in place of None, all ranks apply the same variables' constraints.
            apply({key: _or_zeros(given.get(key), each) for key, each in every.items()})

        def finish() -> None:
            sums = _take_sums(optimizer, every)
            totals = {k: sums[k] + backend.to_dense(g) for k, g in given.items() if g is not None}
            apply(self._reduced(optimizer, totals, every, sums))

        steps = optimizer.gradient_accumulation_steps
        backend.cond((optimizer._iterations + 1) % steps == 0, finish, accumulate)
        return optimizer._iterations

    def _reduced(self, optimizer: Any, gradients: ByKey, variables: ByKey, sums: ByKey) -> ByKey:
        """Returns the gradients to apply. A variable for which no rank has one gets None.

        If only other ranks have a gradient, this rank contributes the entry in `sums`, or zeros.
        """
        local = {backend.key(each) for each in self.local_variables}
        results = {k: g for k, g in gradients.items() if k in local and g is not None}
        shared = [key for key in variables if key not in local]
        own = [gradients.get(key) for key in shared]
        sources = [variables[key] for key in shared]
        if results and scales_loss(optimizer):
            # An overflow in a local gradient must make all ranks skip the step.
            factor = backend.one_or_nan(list(results.values()))
            own = [None if each is None else backend.scaled(each, factor) for each in own]
        if self.settings.scale_local_gradients:
            factor = 1 / len(self.settings.process_set.ranks)
            results = {key: backend.scaled(each, factor) for key, each in results.items()}
        if not sums:
            return results | dict(zip(shared, self._reduce(own, sources), strict=True))
        # Every rank sends all its sums, and a scalar for each variable that has a gradient now.
        scalar = backend.to_dense(0.0)
        marks = [None if each is None else scalar for each in own]
        own = [sums[key] if each is None else each for key, each in zip(shared, own, strict=True)]
        reduced = self._reduce(own + marks, sources + [scalar] * len(marks))
        for key, total, mark in zip(shared, reduced, reduced[len(shared) :], strict=False):
            results[key] = None if mark is None else total
        return results

    def _reduce(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        settings = self.settings
        return backend.reduce_gradients(
            gradients,
            variables,
            op=settings.op,
            compression=settings.compression,
            sparse_as_dense=settings.sparse_as_dense,
            gradient_predivide_factor=settings.gradient_predivide_factor,
            process_set=settings.process_set,
        )


def accumulates_alone(optimizer: Any) -> bool:
    """Returns whether Keras's `gradient_accumulation_steps` adds up unreduced gradients.

    It cannot within a `LossScaleOptimizer`, which checks each gradient, or for float8 scales.
    """
    if not (is_keras_3(optimizer) and optimizer.gradient_accumulation_steps and optimizer.built):
        return False
    variables = optimizer._trainable_variables
    return not any(getattr(each, "overwrite_with_gradient", False) for each in variables)


def _or_zeros(gradient: Any, variable: Any) -> Any:
    return backend.zeros_like(variable) if gradient is None else backend.to_dense(gradient)


def _take_sums(optimizer: Any, variables: ByKey) -> ByKey:
    """Returns what Keras has accumulated for each variable, and sets its accumulators to zero."""
    sums = {}
    for key, variable in variables.items():
        accumulator = optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]
        sums[key] = backend.snapshot(accumulator)
        accumulator.assign(backend.zeros_like(accumulator))
    return sums
