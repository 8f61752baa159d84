"""Imports the module for the framework that Keras runs on, and no other framework."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from .._errors import UsageError
from ._version import BACKEND

__all__ = ["backend", "check_backend"]


def check_backend() -> None:
    """Raises an error if hvcore cannot train on the backend of Keras."""
    if BACKEND not in ("jax", "tensorflow", "torch"):
        raise UsageError(
            f"Keras runs on {BACKEND}, which hvcore.keras does not support; "
            "set KERAS_BACKEND to jax, tensorflow or torch"
        )


if BACKEND == "torch" and not TYPE_CHECKING:
    from . import _on_torch as backend
elif BACKEND == "jax" and not TYPE_CHECKING:
    from . import _on_jax as backend
else:
    if find_spec("tensorflow") is None:
        check_backend()
    from . import _on_tensorflow as backend
