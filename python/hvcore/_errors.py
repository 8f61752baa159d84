"""hvcore's exceptions. The native module raises these in place of its C++ exceptions."""


class Error(RuntimeError):
    """The base class of hvcore's exceptions."""


class UsageError(Error, ValueError):
    """This rank passed a bad argument or setting. The communicator stays usable."""


class WaitTimeoutError(Error, TimeoutError):
    """The `timeout` of one wait has passed. The call is still pending, and can be waited for."""


class LeftJob(SystemExit):
    """This process has left its job on request, or is a newcomer whose job has finished first.

    If nothing catches it, the process ends with status 0. The attribute `reason` says which it is.
    """

    def __init__(self, reason: object = "") -> None:
        super().__init__(0)
        self.reason = reason


class CollectiveError(Error):
    """A collective failed for a reason other than this rank's own arguments."""


class MismatchError(CollectiveError):
    """Ranks disagree about a call. Outputs are untouched, and the communicator stays usable."""


class CollectiveTimeoutError(CollectiveError):
    """A wait lasted longer than its limit. This ends the communicator."""


class PeerError(CollectiveError):
    """Another rank died, failed or left while it was needed. This ends the communicator.

    The attribute `rank` is the rank that was lost.
    """

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


class BackendError(CollectiveError):
    """The operating system or a backend's library failed. This ends the communicator."""


class ResourceError(BackendError):
    """Some rank lacks the memory or file for a set-up call. The communicator stays usable."""
