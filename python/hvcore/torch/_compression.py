from typing import Any, Protocol

import torch


class Compressor(Protocol):
    def compress(self, tensor: torch.Tensor, /) -> tuple[torch.Tensor, Any]: ...
    def decompress(self, tensor: torch.Tensor, context: Any, /) -> torch.Tensor: ...


class _Cast:
    """Sends floating-point tensors as `dtype`, if there is one."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype | None]:
        if self._dtype is None or not tensor.is_floating_point():
            return tensor, None
        return tensor.to(self._dtype), tensor.dtype

    def decompress(self, tensor: torch.Tensor, ctx: torch.dtype | None) -> torch.Tensor:
        return tensor if ctx is None else tensor.to(ctx)


class Compression:
    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)
