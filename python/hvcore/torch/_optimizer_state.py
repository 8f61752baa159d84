"""Reads and overwrites an optimizer's state, and keeps the containers that hold it.

`load_state_dict` alone would not do. It replaces `param_groups`, so that a scheduler or a script
that holds the old groups loses its effect, and it converts the state to the parameters' types.
"""

import copy
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._errors import UsageError

_OWN_OPTIONS = ("params", "param_names")


def _optimizers_in(optimizer: Any, found: list[Any]) -> list[Any]:
    """Adds an optimizer to `found`, and those that it wraps, as Lookahead and SAM do."""
    found.append(optimizer)
    for value in vars(optimizer).values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, Optimizer) and not any(each is known for known in found):
                _optimizers_in(each, found)
    return found


def _has_own_loading(optimizer: Any) -> bool:
    """Returns whether the optimizer may have state that only its `load_state_dict` can set."""
    loaders = [
        *(vars(each).get("load_state_dict") for each in (optimizer, *type(optimizer).__mro__)),
        *getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", {}).values(),
        *getattr(optimizer, "_optimizer_load_state_dict_post_hooks", {}).values(),
    ]
    return any(
        not getattr(each, "__module__", "").startswith("hvcore.")
        for each in loaders
        if each not in (None, Optimizer.load_state_dict)
    )


def _refill(own: dict[Any, Any], new: Mapping[Any, Any], kept: Collection[str] = ()) -> None:
    for key in [key for key in own if key not in new and key not in kept]:
        del own[key]
    own.update(new)


class OptimizerAccess:
    """Covers `state`, the options of `param_groups`, and whatever a custom `state_dict()` adds."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not hasattr(optimizer, "load_state_dict") or not hasattr(optimizer, "param_groups"):
            raise UsageError(f"expected an optimizer, not a {type(optimizer).__name__}")
        self._optimizer = optimizer
        # A wrapper whose `state` and `param_groups` are properties holds nothing itself.
        self._holders = [
            each
            for each in _optimizers_in(optimizer, [])
            if "state" in vars(each) and "param_groups" in vars(each)
        ]
        self._groups = [
            group for each in [optimizer, *self._holders] for group in each.param_groups
        ]
        self.parameters: Sequence[Tensor] = [p for group in self._groups for p in group["params"]]

    def outline(self, is_root: bool) -> dict[str, str | None]:
        outline: dict[str, str | None] = {}
        for number, group in enumerate(self._groups):
            outline[f"the size of parameter group {number}"] = str(len(group["params"]))
            for index, each in enumerate(group["params"]):
                shape = "lazy" if is_lazy(each) else str(list(each.shape))
                outline[f"the shape of parameter {index} in group {number}"] = shape
        return outline

    def contents(self) -> Iterator[tuple[Hashable, str]]:
        """Returns what `skip_broadcast` needs. A wrapped optimizer has the plain one's groups."""
        return ((id(group), "the state of an optimizer") for group in self._groups)

    def read(self, is_root: bool) -> dict[str, Any]:
        state: dict[str, Any] = {
            "states": [dict(each.state) for each in self._holders],
            "groups": [
                {key: value for key, value in group.items() if key != "params"}
                for group in self._groups
            ],
        }
        if is_root and _has_own_loading(self._optimizer):
            state["state_dict"] = self._optimizer.state_dict()
        return state

    def write(self, state: dict[str, Any]) -> None:
        if "state_dict" in state:
            held = [(each, each.state, each.param_groups) for each in self._holders]
            self._optimizer.load_state_dict(state["state_dict"])
            for holder, own_state, own_groups in held:
                holder.state, holder.param_groups = own_state, own_groups
        for group, options in zip(self._groups, state["groups"], strict=True):
            _refill(group, options, _OWN_OPTIONS)
        for holder, entries in zip(self._holders, state["states"], strict=True):
            for key, new in entries.items():
                own = holder.state.get(key)
                if isinstance(own, dict) and isinstance(new, dict):
                    _refill(own, new)
                    entries[key] = own
            _refill(holder.state, entries)

    def snapshot(self) -> dict[str, Any]:
        """Returns a copy of the state."""
        return self._copy_of(self.read(is_root=True))

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Returns to a snapshot, which may be used again."""
        if len(snapshot["groups"]) != len(self._groups):
            raise UsageError("the optimizer's parameter groups have changed since its last commit")
        self.write(self._copy_of(snapshot))

    def _copy_of(self, state: dict[str, Any]) -> dict[str, Any]:
        return copy.deepcopy(state, {id(each): each for each in self.parameters})
