class Error(RuntimeError):
    """The base of everything that hvcore raises."""


class UsageError(Error, ValueError):
    """This rank passed a bad argument or setting. A communicator stays usable."""


class CollectiveError(Error):
    """A collective failed for a reason beyond this rank's arguments."""


class MismatchError(CollectiveError):
    """Ranks disagree about a call. Outputs are untouched, and the communicator stays usable."""


class CollectiveTimeoutError(CollectiveError):
    """A wait outlasted its limit. Ends the communicator."""


class PeerError(CollectiveError):
    """Another rank died, failed or left while it was needed. Ends the communicator."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


class BackendError(CollectiveError):
    """The system, or the library under a backend, failed. Ends the communicator."""


class ResourceError(BackendError):
    """Some rank lacks the memory or file for a set-up call. A communicator stays usable."""
