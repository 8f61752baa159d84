"""The backend "hvcore" of torch.distributed, which PyTorch finds through an entry point."""

from .._errors import UsageError

NAME = "hvcore"

OLDEST_TORCH = (2, 16)
"""Versions 2.14 and 2.15 take a Python backend too, but never see its Work complete in a poll."""


def register() -> None:
    """Makes the backend known to torch.distributed."""
    import torch.distributed

    version = tuple(map(int, torch.__version__.split(".")[:2]))
    if version < OLDEST_TORCH:
        needed = ".".join(map(str, OLDEST_TORCH))
        raise UsageError(
            f'the backend "{NAME}" of torch.distributed needs PyTorch {needed} or later, '
            f"and this is {torch.__version__}"
        )
    from .backend import Backend

    torch.distributed.Backend.register_backend(NAME, Backend, extended_api=True, devices=["cpu"])
