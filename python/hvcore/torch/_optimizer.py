"""Makes a PyTorch optimizer data-parallel."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import UsageError
from .._horovod.ops import Adasum, Average, reduce_op
from .._horovod.world import ProcessSet, after_world_ends, global_process_set, size
from ._compression import Compression, Compressor
from ._differentiable import grouped_allreduce
from ._gradients import GradientGroup, GradientReducer, Reduction

# The classes below are mixins. DistributedOptimizer derives a new class from one of them and the
# user's optimizer class, so only the type checker needs Optimizer as their base.
_Optimizer = torch.optim.Optimizer if TYPE_CHECKING else object

_live: "weakref.WeakSet[_AveragingGradients]" = weakref.WeakSet()
_optimizer_counts: "weakref.WeakKeyDictionary[ProcessSet, int]" = weakref.WeakKeyDictionary()


@after_world_ends.append
def _forget_steps() -> None:
    for each in _live:
        each._gradients.forget()
        each._is_synchronized = False


class _Distributed(_Optimizer):  # type: ignore[misc,valid-type]
    _name: str

    def __init_subclass__(cls) -> None:
        if "step" in vars(cls):
            # Otherwise PyTorch would run the step hooks twice: here, and in the user's class.
            cls.step.hooked = True

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups: list[dict[str, Any]] = self.param_groups
        super().load_state_dict(state_dict)
        # Loading has replaced the list. A scheduler may still use the old one through the plain
        # optimizer, so the old list is kept and gets the new contents.
        groups[:] = self.param_groups
        self.param_groups: list[dict[str, Any]] = groups


class _AveragingGradients(_Distributed):
    """Reduces the gradients during the backward pass, so that all ranks take the same step."""

    _gradients: GradientReducer
    _is_synchronized = False
    _step_synchronizes = True

    @property
    def backward_passes_per_step(self) -> int:
        return self._gradients.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Sets how many backward passes add up before a gradient is reduced."""
        self._gradients.passes_per_step = _checked_passes(passes)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        prefix = f"{self._name}noname.{len(self.param_groups) - 1}."
        added = enumerate(self.param_groups[-1]["params"])
        self._gradients.add([GradientGroup(f"{prefix}{index}", [each]) for index, each in added])

    def synchronize(self) -> None:
        """Waits for the reductions, so that the gradients may be read or changed."""
        self._gradients.finish()
        self._is_synchronized = True

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Keeps `step()` from reducing again the gradients that `synchronize()` has reduced."""
        self._step_synchronizes = False
        try:
            yield
        finally:
            self._step_synchronizes = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Waits for the reduced gradients, and takes a step. Every rank must call this."""

        def evaluate() -> Any:
            assert closure is not None
            self._is_synchronized = False
            loss = closure()
            if self._step_synchronizes and not self._is_synchronized:
                self.synchronize()
            return loss

        if closure is None and self._step_synchronizes:
            if self._is_synchronized:
                warnings.warn(
                    "step() reduces the gradients again after synchronize(); call it inside "
                    "skip_synchronize()",
                    stacklevel=2,
                )
            self.synchronize()
        try:
            return super().step() if closure is None else super().step(evaluate)
        finally:
            self._is_synchronized = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._gradients.is_reducing():
            raise AssertionError(
                "zero_grad() was called after backward(), but before step() or synchronize()"
            )
        self._gradients.forget()
        self._is_synchronized = False
        super().zero_grad(*args, **kwargs)


class _CombiningUpdates(_Distributed):
    """Lets each rank take a step of its own, and then combines the updates with Adasum."""

    _reduction: Reduction
    backward_passes_per_step: int

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = _checked_passes(passes)

    def synchronize(self) -> None:
        """Does nothing, because this optimizer reduces updates instead of gradients."""

    def skip_synchronize(self) -> None:
        raise AssertionError("with Adasum, step() always communicates")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        trained = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        starts = [each.detach().clone() for each in trained]
        loss = super().step(closure)
        with torch.no_grad():
            updates = grouped_allreduce(
                [each - start for each, start in zip(trained, starts, strict=True)],
                name=self._name,
                compression=self._reduction.compression,
                op=Adasum,
                process_set=self._reduction.process_set,
            )
            for each, start, update in zip(trained, starts, updates, strict=True):
                each.copy_(start + update)
        return loss


def _checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise UsageError(f"backward_passes_per_step is {passes!r}; expected 1 or more")
    return passes


def _names_of(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, Tensor]] | None
) -> dict[Tensor, str]:
    """Returns the name of each of the optimizer's parameters, and checks the given names."""
    defaults = {
        each: f"noname.{group}.{index}"
        for group, members in enumerate(optimizer.param_groups)
        for index, each in enumerate(members["params"])
    }
    if named_parameters is None:
        return defaults
    pairs = list(named_parameters)
    if not all(isinstance(each, tuple) and len(each) == 2 for each in pairs):
        raise UsageError("named_parameters must be pairs, such as model.named_parameters() gives")
    if len(dict(pairs)) != len(pairs):
        names = [name for name, _ in pairs]
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise UsageError(f"named_parameters has these names more than once: {repeated}")
    given = {each: name for name, each in pairs}
    if missing := [name for each, name in defaults.items() if each not in given]:
        raise UsageError(f"named_parameters lacks some of the optimizer's parameters: {missing}")
    return {each: given[each] for each in defaults}


def _group_parameters(
    names: dict[Tensor, str], groups: int | Sequence[Sequence[Tensor]] | None, prefix: str
) -> list[GradientGroup]:
    """Makes the groups that were asked for, and a group of one for each other parameter."""
    if isinstance(groups, int) and groups > 0:
        ordered = [each for each in names if each.requires_grad]
        ends = [len(ordered) * index // groups for index in range(groups + 1)]
        groups = [ordered[first:end] for first, end in itertools.pairwise(ends)]
    elif groups is not None and not isinstance(groups, list | tuple):
        raise UsageError(
            f"groups is {groups!r}; expected a positive number, or lists of parameters"
        )
    alone = dict(names)
    gradient_groups = []
    for index, group in enumerate(groups or []):
        members = [each for each in group if alone.pop(each, None) is not None]
        gradient_groups.append(GradientGroup(f"{prefix}group.{index}", members))
    return gradient_groups + [GradientGroup(prefix + name, [each]) for each, name in alone.items()]


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer whose steps use the gradients of all ranks.

    The result is an instance of a subclass of `optimizer`'s class, and shares its state. All ranks
    must make their optimizers in the same order.

    A gradient is reduced after `backward_passes_per_step` passes. `groups` is a number of groups,
    or lists of parameters, whose gradients are each reduced in one call. The gradients are divided
    by `gradient_predivide_factor` before the average, and multiplied by it afterwards.
    """
    reduce_op(op)
    if gradient_predivide_factor != 1 and (op != Average or not gradient_predivide_factor > 0):
        raise UsageError("gradient_predivide_factor must be positive, and needs op=Average")
    if num_groups:
        warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=2)
        groups = num_groups if groups is None else groups
    if process_set.process_set_id is None:
        process_set.communicator()  # This raises an error that says what is missing.
    passes = _checked_passes(backward_passes_per_step)
    factors = 1 / gradient_predivide_factor, gradient_predivide_factor
    reduction = Reduction(compression, op, *factors, sparse_as_dense, process_set)
    _optimizer_counts[process_set] = _optimizer_counts.get(process_set, 0) + 1
    # Each optimizer's calls get their own prefix, since two models may use the same names.
    prefix = f"optimizer{_optimizer_counts[process_set]}/"
    gradient_groups = _group_parameters(_names_of(optimizer, named_parameters), groups, prefix)

    combines_updates = op == Adasum and size() > 1
    bases = _CombiningUpdates if combines_updates else _AveragingGradients, type(optimizer)
    made: Any = object.__new__(type(type(optimizer).__name__, bases, {}))
    # A scheduler may have put a step() of its own on the instance, which would hide ours.
    vars(made).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    made._name = prefix
    if combines_updates:
        made._reduction, made.backward_passes_per_step = reduction, passes
    else:
        made._gradients = GradientReducer(reduction, passes)
        made._gradients.add(gradient_groups)
        _live.add(made)
    return made
