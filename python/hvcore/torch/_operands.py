"""Prepares the tensors of a collective for the core, and writes its results back to them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import CollectiveError
from . import _views as views


def rows_of(tensor: Tensor, collective: str) -> Tensor:
    """Returns what the core gets as the input of a collective that works on rows."""
    is_native = views.is_native(tensor)
    rows = tensor.detach() if is_native else views.encoded(views.resolved(tensor))
    # The core cannot tell that an encoded tensor was a scalar.
    if tensor.dim() == 0 and (collective == "allgather" or not is_native):
        raise CollectiveError(
            f"{collective} needs rows, and a scalar has none; give it the shape [1]"
        )
    return rows


def write_back(target: Tensor, result: Tensor) -> Tensor:
    """Completes an in-place call, for which the core may have written to a copy of `target`."""
    if result is not target:
        if result.is_cuda:  # The copy may have been allocated on another stream.
            result.record_stream(torch.cuda.current_stream(result.device))
        views.overwrite(target, result)
    return target


def stream_of(tensors: Sequence[Tensor]) -> int:
    if tensors and tensors[0].is_cuda:
        return torch.cuda.current_stream(tensors[0].device).cuda_stream
    return 0
