"""The collectives that have no tensors."""

from .._request import Request
from .base import Calls, blocking, identity


class SynchronizationCalls(Calls):
    def barrier_async(self, *, name: str = "") -> Request[None]:
        """Finishes when all ranks have made this call."""
        return self._request(name, self._submitter_for(name).barrier(name), identity)

    def join_async(self) -> Request[int]:
        """Lets the other ranks make collective calls without this one, until all have joined.

        The result is the last rank that joined.
        """
        return self._request("", self._submitter.join(), identity)

    barrier = blocking(barrier_async)
    join = blocking(join_async)
