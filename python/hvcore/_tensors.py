"""Converts a result to the framework of its input, without importing any framework."""

import sys
from typing import Any, Protocol

import numpy as np


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Tensor = SupportsDLPack | memoryview | bytearray
"""What a collective takes. Any other object with the buffer protocol works too."""


def like(model: object, result: Any) -> Any:
    """Returns `result` as a tensor of the framework that `model` belongs to, without a copy."""
    for kind in type(model).__mro__:
        package = kind.__module__.partition(".")[0]
        if package == "tensorflow":
            return sys.modules[package].experimental.dlpack.from_dlpack(result.__dlpack__())
        if package in ("torch", "cupy"):
            return sys.modules[package].from_dlpack(result)
    if not isinstance(model, np.ndarray | np.generic) and hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(result)
    return np.asarray(result)
