"""Reads and overwrites the entries of a module, of its `state_dict()`, or of a list."""

import copy
import gc
import warnings
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._errors import MismatchError, UsageError
from . import _pickling as pickling
from . import _views as views


def _is_tensor_entry(key: object, value: object) -> bool:
    """Extra state is not one even if it is a tensor, because it may be a copy of any size."""
    return isinstance(value, Tensor) and not str(key).endswith("_extra_state")


def _needs_loading(key: object, value: Any) -> bool:
    """Returns whether overwriting an entry of a `state_dict()` may leave its module unchanged."""
    return not (_is_tensor_entry(key, value) and (views.is_dense(value) or is_lazy(value)))


def _copy_of(entries: Mapping[str, Any]) -> Mapping[str, Any]:
    """Makes a deep copy. It clones the sparse tensors, some of which `deepcopy` refuses."""
    tensors = [each for each in entries.values() if isinstance(each, Tensor)]
    clones = {id(each): each.clone() for each in tensors if each.layout is not torch.strided}
    return copy.deepcopy(entries, clones)


class EntriesAccess:
    """Overwrites the tensors of a mapping in place, and replaces its other values."""

    parameters: Sequence[Tensor] = ()

    def __init__(self, entries: Mapping[Any, Any]) -> None:
        self.entries = entries

    def outline(self, is_root: bool) -> dict[str, str | None]:
        outline: dict[str, str | None] = {}
        for key, value in self.entries.items():
            part = f"the entry {key!r}"
            if not _is_tensor_entry(key, value):
                outline[part] = "an object"
            elif is_lazy(value) and not is_root:
                outline[part] = None
            else:
                views.require_values(value, part)
                outline[part] = views.describe(value)
        return outline

    def contents(self) -> Iterator[tuple[Hashable, str]]:
        """Returns what `skip_broadcast` needs. A tensor is identified by its address."""
        for key, value in self.entries.items():
            if views.is_dense(value) and value.numel() > 0:
                yield value.data_ptr(), f"the tensor {key!r}"
            elif not isinstance(value, Tensor) and not hasattr(self.entries, "_metadata"):
                yield object(), f"the entry {key!r}"  # It does not belong to a module.

    def read(self, is_root: bool) -> dict[Any, Any]:
        return dict(self.entries)

    def write(self, state: Mapping[Any, Any]) -> None:
        written: dict[object, object] = {}
        # Entries that were received in place come first, as the others are checked against them.
        for key in sorted(state, key=lambda key: state[key] is not self.entries.get(key)):
            own: Any = self.entries.get(key)
            new = state[key]
            if is_lazy(own):
                own.materialize(new.shape)
            if own is not new and not self._can_overwrite(own, new):
                self._replace(key, new)
            elif views.is_dense(own) and views.view_key(own) in written:
                self._check_tie(key, written[views.view_key(own)], own, new)
            else:
                if own is not new:
                    views.overwrite(own, new)
                if views.is_dense(own):
                    written[views.view_key(own)] = key

    @staticmethod
    def _can_overwrite(own: object, new: object) -> bool:
        if not isinstance(own, Tensor) or not isinstance(new, Tensor):
            return False
        return views.describe(own) == views.describe(new)

    @staticmethod
    def _check_tie(key: object, first_key: object, own: Tensor, new: Tensor) -> None:
        if views.view_key(own) != views.view_key(new) and not views.have_same_bits(own, new):
            raise MismatchError(
                f"{key!r} and {first_key!r} are one tensor on this rank, but have different "
                "values on the root; tie them on all ranks or on none"
            )

    def _replace(self, key: object, value: object) -> None:
        if not isinstance(self.entries, MutableMapping):
            raise UsageError(
                f"cannot replace the entry {key!r} of a read-only mapping; pass a dict"
            )
        self.entries[key] = value


class ModuleAccess(EntriesAccess):
    """Also loads the entries into their module, since some are only copies of what it holds."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        try:
            super().__init__(module.state_dict(keep_vars=True))
        except TypeError:  # The module has replaced the method by one without arguments.
            super().__init__(module.state_dict())

    def write(self, state: Mapping[Any, Any]) -> None:
        super().write(state)
        self._module.load_state_dict(self.entries, strict=False)

    def snapshot(self) -> Mapping[str, Any]:
        """Returns a copy of the state, without the entries that are still uninitialized."""
        state = self._module.state_dict()
        return _copy_of({key: value for key, value in state.items() if not is_lazy(value)})

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Returns to a snapshot, which may be used again."""
        if lost := snapshot.keys() - self.entries.keys():
            raise UsageError(f"the model has lost {sorted(lost)} since its last commit")
        self.write(_copy_of(snapshot))


class StateDictAccess(EntriesAccess):
    """Also reaches the module that a `state_dict()` came from, if some entries need loading."""

    def write(self, state: Mapping[Any, Any]) -> None:
        copies = [key for key, value in self.entries.items() if _needs_loading(key, value)]
        module = self._find_module() if copies else None
        super().write(state)
        if module is not None:
            ModuleAccess(module).write(self.entries)
        elif copies:
            warnings.warn(
                f"broadcast_parameters has updated {copies[0]!r} in the state_dict, but in no "
                "module; call load_state_dict() next, or pass the module itself",
                stacklevel=4,
            )

    def _find_module(self) -> nn.Module | None:
        """Returns the module whose `state_dict()` has the same keys and the same memory, if any.

        A state_dict does not refer to its module, so this searches all the objects of the process.
        """
        own = _views_in(self.entries)
        names = set(getattr(self.entries, "_metadata", ()))
        certain: list[nn.Module] = []
        possible: list[nn.Module] = []
        for module in _live_modules():
            if {name for name, _ in module.named_modules(remove_duplicate=False)} == names:
                # What two results share is the module's own memory. The rest are copies.
                first, second = module.state_dict(), module.state_dict()
                held = _views_in(first) & _views_in(second)
                if first.keys() == self.entries.keys() and held <= own:
                    (certain if held else possible).append(module)
        if len(certain) != 1 and (certain or possible):
            raise UsageError(
                "cannot tell which module this state_dict belongs to, and it holds only copies of "
                "some entries; pass the module itself to broadcast_parameters"
            )
        return certain[0] if certain else None


def _live_modules() -> list[nn.Module]:
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    return [each for each in modules if "_modules" in vars(each)]  # The others are half made.


def _views_in(entries: Mapping[Any, Any]) -> set[object]:
    tensors = list(pickling.tensors_by_path(entries).values())
    tensors += [t._values() for t in entries.values() if isinstance(t, Tensor) and t.is_sparse]
    return {views.view_key(each) for each in tensors if each.numel()}


def access_to(params: Any) -> EntriesAccess:
    """Returns the access for an argument of `broadcast_parameters`."""
    if isinstance(params, nn.Module):
        return ModuleAccess(params)
    if isinstance(params, Mapping):
        return StateDictAccess(params) if hasattr(params, "_metadata") else EntriesAccess(params)
    if not isinstance(params, list):
        raise UsageError(
            f"params is a {type(params).__name__}; expected a dict, a list or a module"
        )
    entries: dict[object, Tensor] = {}
    unnamed = 0
    for each in params:
        key, tensor = each if isinstance(each, tuple) else (None, each)
        if not isinstance(tensor, Tensor):
            raise UsageError(f"the list has a {type(tensor).__name__}; pass tensors, or a dict")
        if not key or key in entries:
            key, unnamed = ("unnamed", unnamed), unnamed + 1
        entries[key] = tensor
    return EntriesAccess(MappingProxyType(entries))
