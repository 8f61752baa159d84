"""Adds up the gradients of several backward passes on each rank, so that they are reduced once."""

from collections.abc import Callable, Hashable
from typing import Any

from .._errors import UsageError
from ._backend import backend
from ._version import BACKEND

Step = Callable[[list[Any], list[Any]], Any]
"""Takes gradients, of which some may be None, and their variables."""


class Accumulator:
    """Implements `backward_passes_per_step`. The sums are dense, and belong to this rank."""

    def __init__(self, passes: int, averages: bool) -> None:
        self._passes = passes
        self._factor = 1 / passes if averages else 1
        self._variables: dict[Hashable, Any] = {}
        self._sums: dict[Hashable, Any] = {}
        # A pattern is the set of variables that have had a gradient since the last update.
        self._patterns: list[frozenset[Hashable]] = [frozenset()]
        self._pattern = backend.new_variable((), "int32")
        self.count = backend.new_variable((), "int32")

    def own_state(self) -> list[Any]:
        """Returns the variables that differ between ranks. All are zero after an update."""
        return [self._pattern, *self._sums.values()]

    def add(self, gradients: list[Any], variables: list[Any], update: Step) -> None:
        """Adds one pass. After the last pass of an update, it calls `update` with the sums."""
        if BACKEND == "jax" and not backend.is_eager():
            raise UsageError(
                "on JAX, fit and stateless_apply have no place for the sums of "
                "backward_passes_per_step; give the optimizer gradient_accumulation_steps"
            )
        keys = [backend.key(each) for each in variables]
        self._variables.update(zip(keys, variables, strict=True))
        used = {key for key, each in zip(keys, gradients, strict=True) if each is not None}
        pattern = self._note_pattern(frozenset(used))
        for key, gradient, variable in zip(keys, gradients, variables, strict=True):
            if gradient is None:
                continue
            if getattr(variable, "overwrite_with_gradient", False):
                raise UsageError(
                    "backward_passes_per_step cannot add up the scales of a float8 layer; "
                    "give the optimizer gradient_accumulation_steps"
                )
            if key not in self._sums:
                self._sums[key] = backend.new_variable(variable.shape, gradient.dtype)
            self._sums[key].assign_add(backend.to_dense(gradient))

        def finish() -> None:
            sums = [self._take(key) if key in pattern else None for key in self._variables]
            self.count.assign(0)
            self._pattern.assign(0)
            update(sums, list(self._variables.values()))

        self.count.assign_add(1)
        backend.cond(self.count >= self._passes, finish, lambda: None)

    def _take(self, key: Hashable) -> Any:
        total = backend.scaled(backend.to_dense(self._sums[key]), self._factor)
        self._sums[key].assign(backend.zeros_like(total))
        return total

    def _note_pattern(self, pattern: frozenset[Hashable]) -> frozenset[Hashable]:
        """Records which variables have a gradient, and returns those of the update so far."""
        if backend.is_eager():
            pattern |= self._patterns[int(backend.to_numpy(self._pattern))]
        if pattern not in self._patterns:
            self._patterns.append(pattern)
        number = self._patterns.index(pattern)
        if not backend.is_eager():
            # A graph updates the variables that had a gradient when it was traced. The update
            # follows the assignment below, and so no rank starts its allreduce if the check fails.
            number = backend.checked(
                number,
                (self._pattern == 0) | (self._pattern == number),
                "with backward_passes_per_step in a tf.function, all passes of an update must "
                "have gradients for the same variables; pass zeros for the others, or run eagerly",
            )
        self._pattern.assign(number)
        return pattern
