"""The base classes of Communicator, each of which has one family of its calls."""

from .messages import MessageCalls
from .movement import MovementCalls
from .reductions import ReductionCalls
from .synchronization import SynchronizationCalls


class AllCalls(ReductionCalls, MovementCalls, MessageCalls, SynchronizationCalls):
    """Every collective and message."""
