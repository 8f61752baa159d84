"""Pickles a nested value without its dense tensors, so that those can be transferred in place."""

import io
import operator
import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from inspect import ismodule
from typing import Any

import torch
from torch import Tensor

from .._horovod.script_classes import ScriptPickler
from ._views import is_dense, view_key

Path = tuple[str, ...]
"""The keys and indices that lead to an item of a nested value."""


class _Pickler(ScriptPickler):
    def __init__(self, file: io.BytesIO, parameters: Sequence[Tensor]) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._by_view: dict[object, int] = {}
        self._parameters = {id(each): index for index, each in enumerate(parameters)}

    def persistent_id(self, value: Any) -> int | None:
        """Numbers the parameters from 0 upwards, and the dense tensors from -1 downwards."""
        if id(value) in self._parameters:
            return self._parameters[id(value)]
        if not is_dense(value):
            return None
        index = self._by_view.setdefault(view_key(value), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(value)
        return -1 - index

    def reducer_override(self, value: Any) -> Any:
        """Takes a tensor of another layout apart into dense ones.

        PyTorch cannot pickle an MKL-DNN tensor, and keeps each sparse tensor that it unpickles
        alive until the next `torch.load`.
        """
        if not isinstance(value, Tensor) or value.layout is torch.strided or value.is_nested:
            return super().reducer_override(value)
        value = value.detach()
        if value.is_mkldnn:
            return operator.methodcaller("to_mkldnn"), (value.to_dense(),)
        if value.is_sparse:
            make = partial(torch.sparse_coo_tensor, is_coalesced=value.is_coalesced())
            parts = [value._indices(), value._values()]
        else:
            make = partial(torch.sparse_compressed_tensor, layout=value.layout)
            if value.layout in (torch.sparse_csr, torch.sparse_bsr):
                parts = [value.crow_indices(), value.col_indices(), value.values()]
            else:
                parts = [value.ccol_indices(), value.row_indices(), value.values()]
        return partial(make, check_invariants=False), (*parts, value.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, tensors: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._parameters = tensors, parameters

    def persistent_load(self, index: int) -> Tensor:
        return self._parameters[index] if index >= 0 else self._tensors[-1 - index]


def dumps(value: Any, parameters: Sequence[Tensor] = ()) -> tuple[bytes, list[Tensor]]:
    """Returns the pickle of `value`, and the dense tensors that it leaves out, each view once.

    The `parameters` are in neither: the pickle refers to them by their position.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, parameters)
    pickler.dump(value)
    return file.getvalue(), pickler.tensors


def loads(data: bytes, tensors: Sequence[Tensor], parameters: Sequence[Tensor] = ()) -> Any:
    """Undoes `dumps`. The result contains the given tensors and parameters, and not copies."""
    return _Unpickler(data, tensors, parameters).load()


def tensors_by_path(value: Any, parameters: Sequence[Tensor] = ()) -> dict[Path, Tensor]:
    """Returns the dense tensors within containers and objects, apart from the `parameters`."""
    positions = {id(each): f"parameter {index}" for index, each in enumerate(parameters)}
    visited: dict[int, object] = {}

    def walk(item: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
        if isinstance(item, Tensor):
            if is_dense(item) and id(item) not in positions:
                yield path, item
        elif id(item) not in visited:
            visited[id(item)] = item
            for key, child in _children_of(item):
                yield from walk(child, (*path, positions.get(id(key)) or repr(key)))

    return dict(walk(value, ()))


def _children_of(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple | deque):
        return list(enumerate(item))
    # The tensors of a callable, such as a module, are not state of whatever refers to it.
    is_record = hasattr(item, "__dict__") and not (callable(item) or ismodule(item))
    return list(vars(item).items()) if is_record else []
