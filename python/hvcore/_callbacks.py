"""Runs completion callbacks on a small pool of threads, which all communicators share."""

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable

from . import _core

_MOST_IDLE_THREADS = 2

_GROWTH_DELAY = 0.001
"""A further thread waits for this many seconds before it works, so that a burst of short callbacks
does not start a thread for each."""


class _Pool:
    """Keeps one thread idle while calls are watched, since a callback may wait for a later one."""

    def __init__(self) -> None:
        self._finished = _core.CompletionQueue()
        self._tags = itertools.count()
        self._changed = threading.Condition()  # It guards the attributes below.
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._idle = 0
        self._busy = 0
        self._is_closed = False

    def watch(self, call: _core.Call, callback: Callable[[], None]) -> None:
        with self._changed:
            self._keep_a_thread_idle()
            tag = next(self._tags)
            self._callbacks[tag] = callback
        try:
            call.notify(self._finished, tag)
        except BaseException:
            with self._changed:
                self._callbacks.pop(tag, None)
            raise

    def close(self, limit: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._callbacks and not self._busy, limit)
            self._is_closed = True

    def _keep_a_thread_idle(self) -> None:
        if not self._idle and not self._is_closed:
            delay = _GROWTH_DELAY if self._busy else 0
            name = "hvcore-callbacks"
            threading.Thread(target=self._serve, args=(delay,), name=name, daemon=True).start()
            self._idle += 1

    def _serve(self, delay: float) -> None:
        time.sleep(delay)
        while self._run(self._finished.take()):
            pass

    def _run(self, tag: int) -> bool:
        """Runs one callback, and returns whether this thread should take another."""
        with self._changed:
            callback = self._callbacks.pop(tag, None)
            if callback is None or self._is_closed:
                return not self._is_closed
            self._idle -= 1
            self._busy += 1
            if self._callbacks:
                try:
                    self._keep_a_thread_idle()
                except RuntimeError:  # The other callbacks then have to wait for this one.
                    logging.getLogger("hvcore").exception("cannot start a callback thread")
        try:
            callback()
        except BaseException:
            logging.getLogger("hvcore").exception("a completion callback raised an exception")
        del callback  # It may hold the last reference to tensors or to a communicator.
        with self._changed:
            self._busy -= 1
            goes_on = self._idle < _MOST_IDLE_THREADS
            self._idle += goes_on
            self._changed.notify_all()
        return goes_on


_pool = _Pool()


def call_when_finished(call: _core.Call, callback: Callable[[], None]) -> None:
    """Has `callback` called once `call` has finished on the host. It must keep `call` alive."""
    _pool.watch(call, callback)


def finish_callbacks() -> None:
    """Gives the remaining callbacks a few seconds, and then lets no more start.

    This is for the exit, after all calls have ended. Python stops a thread that is still running
    then, which would abort the process if the thread were inside a framework's C++ code.
    """
    _pool.close(5)


def _replace_pool() -> None:
    """A forked child has none of the pool's threads, and its locks may be held."""
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_replace_pool)
