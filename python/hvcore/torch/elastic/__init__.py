"""Elastic training with PyTorch, which goes on from its last commit when the ranks change."""

from ..._horovod.elastic import (
    HostsUpdatedInterrupt,
    ObjectState,
    State,
    is_newcomer,
    request_leave,
    run,
)
from .sampler import ElasticSampler
from .state import TorchState

__all__ = [
    "ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "is_newcomer",
    "request_leave", "run",
]  # fmt: skip
