"""Elastic training, which goes on from its last commit (checkpoint) when the ranks change."""

from ..world import is_newcomer
from .loop import AnyState, Arguments, Result, request_leave, run
from .state import HostsUpdatedInterrupt, ObjectState, State, before_commit

__all__ = [
    "AnyState", "Arguments", "HostsUpdatedInterrupt", "ObjectState", "Result", "State",
    "before_commit", "is_newcomer", "request_leave", "run",
]  # fmt: skip
