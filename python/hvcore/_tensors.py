"""Results in the framework of their inputs, without importing any."""

import sys
from typing import Any, Protocol

import numpy as np


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Tensor = SupportsDLPack | memoryview | bytearray
"""Or any other object with the buffer protocol."""


def like(model: object, result: Any) -> Any:
    """`result`, without a copy, as a tensor of the framework that `model` belongs to."""
    for kind in type(model).__mro__:
        package = kind.__module__.partition(".")[0]
        if package == "tensorflow":
            return sys.modules[package].experimental.dlpack.from_dlpack(result.__dlpack__())
        if package in ("torch", "cupy"):
            return sys.modules[package].from_dlpack(result)
    if not isinstance(model, np.ndarray | np.generic) and hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(result)
    return np.asarray(result)
