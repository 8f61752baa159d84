"""The handles of the asynchronous collectives.

An asynchronous collective returns an integer handle, for which `synchronize` returns the result.
Every rank of the process set must make each call, and must leave its tensors alone until the call
has finished.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from .._errors import Error, UsageError
from .._horovod.world import after_world_ends
from .._request import Request, gpu_of_request

__all__ = ["poll", "synchronize"]

Finish = Callable[[Any], Any]
"""Turns the result of a request into that of the call."""

_numbers = itertools.count(1)
_handles: dict[int, tuple[Request[Any], Finish]] = {}
after_world_ends.append(_handles.clear)


def new_handle(request: Request[Any], finish: Finish) -> int:
    handle = next(_numbers)
    _handles[handle] = request, finish
    return handle


def wait_for(request: Request[Any]) -> Any:
    """For CUDA tensors, only the current stream waits, as it does for PyTorch's own operations."""
    gpu = gpu_of_request(request)
    return request.wait(None if gpu is None else torch.cuda.current_stream(gpu).cuda_stream)


def poll(handle: int) -> bool:
    """Returns whether the call has finished, so that `synchronize` would not wait."""
    if handle not in _handles:
        raise UsageError(f"handle {handle} is unknown, or has been synchronized")
    try:
        return _handles[handle][0].test()
    except Error:
        return True


def synchronize(handle: int) -> Any:
    """Waits for a call, frees its handle, and returns its result or raises its error.

    For CUDA tensors, the current stream waits for the GPU in place of this thread. It returns None
    for a handle that is unknown.
    """
    entry = _handles.get(handle)
    if entry is None:
        return None
    request, finish = entry
    try:
        result = wait_for(request)
    except Error:
        del _handles[handle]
        raise
    del _handles[handle]
    return finish(result)
