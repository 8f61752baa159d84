"""What hvcore.ray and hvcore.spark share. They start jobs on a cluster that schedules the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from .._errors import UsageError


@contextmanager
def needing_extra(extra: str, module: str) -> Iterator[None]:
    """Says what to install if an import fails for want of the module of an optional extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        message = f"hvcore.{extra} needs {module}; install it with: pip install 'hvcore[{extra}]'"
        raise ModuleNotFoundError(message, name=module) from None


def check_counts(**counts: object) -> None:
    """Raises UsageError unless each argument is None or a positive integer."""
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
            raise UsageError(f"{name} is {count!r}, but must be a positive integer")
