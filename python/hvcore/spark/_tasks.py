"""Submits the tasks of one job to Spark, and accepts their connections."""

import secrets
import socket
import threading
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from pyspark import RDD, InheritableThread, SparkContext

from .._cluster.variables import Location
from ..run._process_groups import start_thread
from ._link import Link

# Spark gets this many seconds to end its job, by itself or after being told to cancel it.
_TIME_TO_END = 10
_ACCEPT_RETRY_INTERVAL = 1.0


class Tasks:
    """A job of Spark.

    `serve` is called on a new thread with the link, the partition and the location of each attempt
    that connects. The link ends when it returns.
    """

    def __init__(self, context: SparkContext, serve: Callable[[Link, int, Location], None]) -> None:
        self._context = context
        self._serve = serve
        self._tag = f"hvcore-{secrets.token_hex(8)}"
        self._links: set[Link] = set()
        self._collector: InheritableThread | None = None
        self.error: Exception | None = None  # This says why Spark's job has failed, if it has.
        self.key = secrets.token_bytes(32)
        settings = context.getConf()
        host = str(settings.get("spark.driver.host")).strip("[]")
        bound = str(settings.get("spark.driver.bindAddress", host)).strip("[]")
        family, *_, address = socket.getaddrinfo(bound, 0, type=socket.SOCK_STREAM)[0]
        self._listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        self._listener.settimeout(None)
        self.address: tuple[str, int] = (host, self._listener.getsockname()[1])
        self._is_closing = threading.Event()
        self._acceptor = start_thread(self._accept)

    def submit(self, tasks: "RDD[Any]", on_failure: Callable[[], None]) -> None:
        """Computes `tasks` in the background, with this thread's job group and scheduler pool."""

        def collect() -> None:
            try:
                self._context.addJobTag(self._tag)
                tasks.collect()
            except Exception as error:
                self.error = error
                on_failure()

        self._collector = InheritableThread(collect, daemon=True)
        self._collector.start()

    def wait(self) -> None:
        """Lets Spark finish a job whose tasks are all ending, so that it counts as a success."""
        assert self._collector is not None
        self._collector.join(_TIME_TO_END)

    def close(self) -> None:
        """Cancels Spark's job if it still runs, and ends all links."""
        try:
            if self._collector is not None:
                self._cancel(self._collector)
        finally:
            self._is_closing.set()
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._listener.close()
            for link in self._links.copy():
                link.end()

    def _cancel(self, collector: InheritableThread) -> None:
        # The request has no effect if Spark has not seen the job yet, so it is repeated.
        for _ in range(_TIME_TO_END):
            if collector.is_alive():
                with suppress(Exception):  # The context may have been stopped.
                    self._context.cancelJobsWithTag(self._tag)
                collector.join(1)

    def _accept(self) -> None:
        while not self._is_closing.is_set():
            try:
                link = Link(self._listener.accept()[0])
            except OSError as error:  # Descriptors may have run out, or the peer may have gone.
                if not self._is_closing.wait(_ACCEPT_RETRY_INTERVAL):
                    warnings.warn(f"cannot accept a task's connection: {error}", stacklevel=1)
            else:
                self._links.add(link)
                start_thread(self._admit, link)

    def _admit(self, link: Link) -> None:
        with closing(link):
            hello = next(iter(link), None) if link.authenticate(self.key, is_driver=True) else None
            if hello is not None:
                self._serve(link, *hello)
        self._links.discard(link)
