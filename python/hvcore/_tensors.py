"""Takes tensors from their frameworks and returns results to them, without importing any."""

import importlib
import sys
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._errors import UsageError


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


Tensor = SupportsDLPack | memoryview | bytearray
"""What a call takes. Any other object with the buffer protocol works too."""

_IMMUTABLE = frozenset({"jax", "jaxlib", "tensorflow"})
"""The packages whose tensors must never change, although they export them as writable."""

_ML_DTYPES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}
"""The DLPack codes of the element types that NumPy has only through the package ml_dtypes."""


def _packages_of(tensor: object) -> list[str]:
    return [kind.__module__.partition(".")[0] for kind in type(tensor).__mro__]


def exportable(tensor: Any, is_output: bool) -> Any:
    """Returns an object that exports the values of `tensor` faithfully, or raises `UsageError`.

    The native module calls this for all but NumPy arrays and DLPack capsules. If `is_output`, the
    export must be the tensor's own memory, which the call then overwrites.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return _exportable_by_torch(torch, tensor, is_output)
    if is_output and not _IMMUTABLE.isdisjoint(_packages_of(tensor)):
        raise UsageError(
            f"this {type(tensor).__name__} is immutable, and the call would write to it; "
            "pass a writable copy, such as numpy.array(tensor)"
        )
    if not hasattr(tensor, "__dlpack__"):
        with suppress(BufferError, TypeError, ValueError):  # The native module names the fault.
            return memoryview(tensor)  # This fills in the strides, which ctypes leaves out.
    elif is_output:
        try:
            return tensor.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:  # The producer is older than these arguments, and so never copies.
            pass
        except (BufferError, ValueError) as error:
            raise UsageError(f"cannot write to this {type(tensor).__name__}: {error}") from None
    return tensor


def _exportable_by_torch(torch: Any, tensor: Any, is_output: bool) -> Any:
    if tensor.is_neg():  # DLPack cannot express a negation that is still pending.
        if is_output:
            raise UsageError("cannot write to a negated view; pass tensor.resolve_neg()")
        tensor = tensor.resolve_neg()
    if tensor.is_conj():  # Nor can it express a pending conjugation.
        if is_output:
            raise UsageError("cannot write to a conjugated view; pass tensor.resolve_conj()")
        tensor = tensor.resolve_conj()
    if is_output and not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)  # A graph that saved it must now raise.
    if type(tensor) is torch.Tensor and tensor.is_cpu:
        try:
            return torch.utils.dlpack.to_dlpack(tensor)  # This is ten times as fast as __dlpack__.
        except (BufferError, RuntimeError):  # The native module names the fault.
            pass
    return tensor


def as_unsigned(tensor: object) -> tuple[NDArray[Any], int] | None:
    """Views an array of one of ml_dtypes' types as unsigned integers, and gives the type's code.

    The native module calls this for a tensor that it could not import. Any other tensor gives None.
    """
    if isinstance(tensor, np.ndarray) and tensor.dtype.name in _ML_DTYPES and tensor.dtype.isnative:
        return tensor.view(f"u{tensor.itemsize}"), _ML_DTYPES[tensor.dtype.name]
    return None


def as_numpy(result: Any) -> NDArray[Any]:
    """Returns a result in host memory as a NumPy array, without a copy."""
    with suppress(BufferError):  # The buffer protocol has no format for ml_dtypes' types.
        return np.asarray(memoryview(result))
    bits, code = _core.as_unsigned(result)
    name = next(name for name, known in _ML_DTYPES.items() if known == code)
    try:
        ml_dtypes = importlib.import_module("ml_dtypes")
    except ImportError:
        raise UsageError(
            f"the result holds {name}, which NumPy has only with the package ml_dtypes; "
            "install that, or ask for a tensor of another framework"
        ) from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return np.asarray(bits).view(dtype)


def like(model: object, result: Any) -> Any:
    """Returns `result` as a tensor of the framework that `model` belongs to, without a copy."""
    for package in _packages_of(model):
        if package == "tensorflow":
            return sys.modules[package].experimental.dlpack.from_dlpack(result.__dlpack__())
        if package in ("torch", "cupy"):
            return sys.modules[package].from_dlpack(result)
    if not isinstance(model, np.ndarray | np.generic) and hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(result)
    return as_numpy(result)
