"""The connection between a task and the driver, which carries pickled messages.

Spark itself carries nothing between a running task and the driver. It only gives each task the
driver's address and a key, which both sides prove to know before they unpickle anything.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

# A host that has stopped answering counts as lost after 10 + 4 * 5 seconds.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPCNT: 4, socket.TCP_KEEPINTVL: 5}
_AUTHENTICATION_TIMEOUT = 60.0


class Link:
    """One end of a connection. Any thread may send or end it, and one may receive."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connected.setsockopt(socket.IPPROTO_TCP, option, value)
        self.own_address: str = connected.getsockname()[0]
        self._socket = connected
        self._connection = Connection(connected.dup().detach())
        self._lock = threading.Lock()

    def authenticate(self, key: bytes, is_driver: bool) -> bool:
        """Returns whether the other side proves in time that it has the same key."""
        deadline = threading.Timer(_AUTHENTICATION_TIMEOUT, self.end)
        deadline.daemon = True
        deadline.start()
        steps = [deliver_challenge, answer_challenge]
        try:
            for step in steps if is_driver else reversed(steps):
                step(self._connection, key)
        except (AssertionError, AuthenticationError, EOFError, OSError):
            return False
        finally:
            deadline.cancel()
        return True

    def send(self, *message: object) -> None:
        """Ignores a broken connection, since the thread that receives deals with that."""
        with self._lock, suppress(OSError):
            self._connection.send(message)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Yields the messages until the connection ends."""
        with suppress(EOFError, OSError):
            while True:
                yield self._connection.recv()

    def end(self) -> None:
        """Makes the connection end on both sides."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Frees the connection. No thread may be receiving."""
        self.end()
        with self._lock:
            self._connection.close()
            self._socket.close()
