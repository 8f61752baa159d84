"""Carries values from the workers of an elastic job to the callbacks on its driver."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

_send: Callable[[dict[str, Any]], None] | None = None


def log(info_dict: dict[str, Any]) -> None:
    """Passes a copy of `info_dict` to each of the `callbacks` of the run, without waiting."""
    if _send is None:
        _warn_once()
    else:
        _send(info_dict)


@functools.cache
def _warn_once() -> None:
    warnings.warn("ray_logger.log has no effect outside of an elastic run", stacklevel=3)
