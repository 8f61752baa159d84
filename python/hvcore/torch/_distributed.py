"""The base of the classes that DistributedOptimizer mixes into the class of an optimizer."""

import copy
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import UsageError
from .._horovod.world import ProcessSet, generation
from ._grad_scaler import Scalable, wrap_grad_scaler
from ._reduction import Reduction

# Only the type checker needs Optimizer as the base. The user's class comes after these mixins.
_Optimizer = torch.optim.Optimizer if TYPE_CHECKING else object

_counts: "weakref.WeakKeyDictionary[ProcessSet, Counter[str]]" = weakref.WeakKeyDictionary()


def next_name(kind: str, process_set: ProcessSet) -> str:
    """Returns a prefix for one optimizer's calls, since two models may use the same names.

    The count starts again when the ranks change, as a newcomer has not made the older optimizers.
    """
    kind = f"generation{generation()}/{kind}" if generation() else kind
    counts = _counts.setdefault(process_set, Counter())
    counts[kind] += 1
    return f"{kind}{counts[kind]}/"


def checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise UsageError(f"backward_passes_per_step is {passes!r}; expected 1 or more")
    return passes


@dataclass
class Options:
    """What DistributedOptimizer was asked for."""

    reduction: Reduction
    passes_per_step: int
    names: dict[Tensor, str]
    groups: dict[str, list[Tensor]]


class Distributed(Scalable, _Optimizer):  # type: ignore[misc,valid-type]
    """Keeps a wrapped optimizer usable as the plain one, and gives it Horovod's attributes."""

    # The prefix keeps these attributes apart from those of the user's class.
    _hvcore_options: Options
    _hvcore_wrapped: list[weakref.ref[Any]]  # The optimizers from which this one was made.

    def __init_subclass__(cls) -> None:
        if "step" in vars(cls):
            # Otherwise PyTorch would run the step hooks twice: here, and in the user's class.
            cls.step.hooked = True

    @classmethod
    def _wrap(cls, given: Any, options: Options) -> Any:
        """Returns an optimizer that shares the state of `given`. It does not communicate yet.

        If `given` is wrapped already, the new options replace its own.
        """
        wrap_grad_scaler()
        plain_class = _plain_class(given)
        made: Any = object.__new__(type(plain_class.__name__, (cls, plain_class), {}))
        vars(made).update(_own_attributes(given))
        made._hvcore_options = options
        made._hvcore_wrapped = [weakref.ref(given), *getattr(given, "_hvcore_wrapped", [])]
        hooks = getattr(given, "_optimizer_load_state_dict_post_hooks", None)
        if hooks is not None and not any(isinstance(each, _SharedState) for each in hooks.values()):
            # The two optimizers share their hooks, so this applies to whichever of them loads.
            given.register_load_state_dict_post_hook(_SharedState(given), prepend=True)
        return made

    def _start(self, name: str) -> None:
        """Gives the optimizer the prefix of its calls."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A copy is started by its first step. One rank alone may make it, even without hvd.init().
        plain: Any = object.__new__(_plain_class(self))
        vars(plain).update(_own_attributes(self))
        return _restore, (type(self).__bases__[0], plain, copy.copy(self._hvcore_options))

    @property
    def op(self) -> int:
        return self._hvcore_options.reduction.op

    @property
    def process_set(self) -> ProcessSet:
        return self._hvcore_options.reduction.process_set

    @property
    def gradient_predivide_factor(self) -> float:
        return self._hvcore_options.reduction.predivide_factor

    @property
    def sparse_as_dense(self) -> bool:
        return self._hvcore_options.reduction.sparse_as_dense

    @property
    def backward_passes_per_step(self) -> int:
        return self._hvcore_options.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Sets how many backward passes add up before a gradient is reduced."""
        self._hvcore_options.passes_per_step = checked_passes(passes)

    def _name_added_parameters(self) -> dict[Tensor, str]:
        """Names the parameters that have come into `param_groups` by any way, and returns them."""
        options = self._hvcore_options
        known = set(map(id, options.names))
        added = [p for group in self.param_groups for p in group["params"] if id(p) not in known]
        if not added:
            return {}
        names = {each: f"added/{index}" for index, each in enumerate(added, len(known))}
        options.names = options.names | names
        options.groups = options.groups | {name: [each] for each, name in names.items()}
        return names

    def _note_step_for_schedulers(self) -> None:
        """Tells a scheduler that was made for the plain optimizer that a step was taken."""
        for reference in self._hvcore_wrapped:
            if (each := reference()) is not None and "step" in vars(each):
                each._opt_called = True
                if hasattr(each.step, "_with_counter"):  # This is how PyTorch 2.1 counts.
                    each._step_count += 1


def _plain_class(optimizer: Any) -> type:
    return type(optimizer).__bases__[1] if isinstance(optimizer, Distributed) else type(optimizer)


def _own_attributes(optimizer: Any) -> dict[str, Any]:
    """Leaves out hvcore's attributes, and a scheduler's `step`, which would hide the class's."""
    return {
        key: value
        for key, value in vars(optimizer).items()
        if key != "step" and not key.startswith("_hvcore_")
    }


def _restore(mixin: type[Distributed], plain: Any, options: Options) -> Any:
    """Makes a copied or unpickled optimizer. Checkpoints refer to this function by its name."""
    return mixin._wrap(plain, options)


class _SharedState:
    """A hook that moves what `load_state_dict` has loaded into the containers it has replaced.

    The plain optimizer, the wrapped one and their schedulers all hold those containers.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._state, self._groups = optimizer.state, optimizer.param_groups

    def __call__(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer.state is not self._state:
            self._state.clear()
            self._state.update(optimizer.state)
            optimizer.state = self._state
        groups = optimizer.param_groups
        if groups is not self._groups and len(groups) == len(self._groups):
            for held, loaded in zip(self._groups, groups, strict=True):
                if held is not loaded:
                    held.clear()
                    held.update(loaded)
            optimizer.param_groups = self._groups
