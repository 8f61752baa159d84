"""Presents a process group's tensors to the core.

A bad argument raises ValueError here, before any call has been submitted.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _to_dlpack

_REDUCIBLE = frozenset(
    {torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2}
    | {getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
_HUGE = 4 << 20
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def memory(tensor: Tensor, *, is_reduced: bool = False) -> Any:
    """Returns a DLPack capsule of a tensor that the call may write to.

    Unlike hvcore's own calls, those of torch.distributed do not count as changes for autograd.
    """
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError("cannot write to a negated or conjugated view")
    if tensor.layout is not torch.strided or not tensor.is_cpu:
        raise ValueError(f"expected a dense CPU tensor, not {tensor.layout} on {tensor.device}")
    if tensor.dtype not in _REDUCIBLE:
        if is_reduced or tensor.is_quantized:
            raise ValueError(f"this call cannot take a tensor of {tensor.dtype}")
        tensor = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
    # Programs often pass a scalar on one rank, and a tensor of one element on another.
    return _to_dlpack(tensor if tensor.dim() else tensor.view(1))


def values(tensor: Tensor, *, is_reduced: bool = False) -> Any:
    """Returns a DLPack capsule of a tensor that the call only reads."""
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.resolve_neg().resolve_conj()
    return memory(tensor, is_reduced=is_reduced)


def flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"expected one tensor for each rank, but this rank passed {len(tensors)}")
    return tensors[0]


def shape_of(tensor: Tensor) -> list[int]:
    return list(tensor.shape) or [1]


def check_list(tensors: Sequence[Tensor], length: int, dtype: torch.dtype) -> None:
    """Checks a list that must have a tensor of `dtype` for each rank."""
    if len(tensors) != length:
        raise ValueError(f"the list has {len(tensors)} tensors, but the group has {length} ranks")
    for each in tensors:
        if each.dtype != dtype:
            raise ValueError(f"the list has a tensor of {each.dtype}, but the call is of {dtype}")


def check_count(what: str, tensor: Tensor, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"{what} has shape {list(tensor.shape)}, but needs {count} elements")


def _scratch(model: Tensor, count: int) -> Tensor:
    """Returns an uninitialized tensor of `count` elements of the type of `model`.

    NumPy asks for huge pages, and PyTorch does not. Page faults would take longer than the call.
    """
    size = count * model.element_size()
    if size < _HUGE:
        return model.new_empty(count)
    return torch.from_numpy(np.empty(size, np.uint8)).view(model.dtype)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the elements of all tensors, end to end."""
    with torch.inference_mode():
        packed = _scratch(tensors[0], sum(each.numel() for each in tensors))
        return torch.cat([flat(each) for each in tensors], out=packed)


class Unpacker:
    """Receives the elements of several outputs end to end, and then copies them to those."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._outputs = outputs
        self.counts = [each.numel() for each in outputs]
        self.packed = _scratch(outputs[0], sum(self.counts))

    def __call__(self, _: object = None) -> None:
        with torch.inference_mode():  # This can write to any tensor, on any thread.
            for output, part in zip(self._outputs, self.packed.split(self.counts), strict=True):
                output.copy_(part if output.dim() == 1 else part.view(output.shape))
