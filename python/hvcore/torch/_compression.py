"""Converts tensors to a smaller type for their transfer."""

from typing import Any, Protocol

import torch

from .. import _core


class Compressor(Protocol):
    """What a `compression` argument must offer.

    `compress` returns the tensor to transfer and a context, which `decompress` gets with the
    result.
    """

    def compress(self, tensor: torch.Tensor, /) -> tuple[torch.Tensor, Any]: ...
    def decompress(self, tensor: torch.Tensor, context: Any, /) -> torch.Tensor: ...


class _Cast:
    """Transfers floating-point tensors as `dtype`, or unchanged if that is None."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype | None]:
        if self._dtype is None or not tensor.is_floating_point():
            return tensor, None
        return tensor.to(self._dtype), tensor.dtype

    def decompress(self, tensor: torch.Tensor, ctx: torch.dtype | None) -> torch.Tensor:
        return tensor if ctx is None else tensor.to(ctx)


class Compression:
    """The compressors that hvcore provides."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)
    int8: Compressor = _Cast(None)


def core_compression(compressor: Compressor) -> _core.Compression:
    """Returns the part of the compression that the core does, between hosts."""
    return _core.Compression.INT8 if compressor is Compression.int8 else _core.Compression.NONE
