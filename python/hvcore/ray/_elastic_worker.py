"""The class of the actors of an elastic job. Each makes one call, and reports on it."""

import os
import queue
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle
import ray

from .._communicator import shut_all_down
from ..run._call import Outcome, outcome_of_error, pickled_result
from ..run._process_groups import start_thread
from . import ray_logger
from ._worker import BaseHorovodWorker

# An event is ("status", a line), ("log", a pickled dict) or, last, ("exit", (status, outcome)).
Event = tuple[str, Any]


class ElasticWorker(BaseHorovodWorker):
    """The call runs on a thread of its own, so that the driver can reach the worker meanwhile."""

    def __init__(self, world_rank: int, world_size: int) -> None:
        super().__init__(world_rank, world_size)
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._leave_file = Path(tempfile.gettempdir(), f"hvcore-leave-{secrets.token_hex(16)}")

    def begin(self, calls: list[Any], variables: dict[str, str]) -> None:
        """`calls` has a reference to the function, which Ray would otherwise unpickle too early."""
        self.update_env_vars(variables | {"HVCORE_LEAVE_FILE": str(self._leave_file)})
        ray_logger._send = lambda values: self._events.put(("log", cloudpickle.dumps(values)))
        start_thread(self._run, *calls)

    def next_events(self) -> list[Event]:
        """Waits for an event, and returns all that there are."""
        events = [self._events.get()]
        while not self._events.empty():
            events.append(self._events.get())
        return events

    def ask_to_leave(self) -> None:
        self._leave_file.touch()

    def _run(self, call: Any) -> None:
        # The status file is a pipe, so that a killed worker leaves no file behind.
        source, sink = os.pipe()
        os.environ["HVCORE_STATUS_FILE"] = f"/dev/fd/{sink}"
        reader = start_thread(self._forward_status, source)
        ending: tuple[int, Outcome | None] = (1, None)
        try:
            ending = (0, Outcome(pickled_result(ray.get(call)())))
        except Exception as error:
            ending = (1, outcome_of_error(error))
        except SystemExit as request:
            if isinstance(request.code, int | None):
                ending = (request.code or 0, None)
            else:
                print(request.code, file=sys.stderr, flush=True)
        finally:
            # The driver will kill this process, so what is due at its exit is done here.
            shut_all_down()
            os.write(sink, b"\n")
            reader.join()
            self._leave_file.unlink(missing_ok=True)
            self._events.put(("exit", ending))

    def _forward_status(self, source: int) -> None:
        """Reads up to an empty line. The pipe may never end, since a fork can hold it open."""
        with os.fdopen(source, errors="replace") as lines:
            while line := lines.readline().rstrip("\n"):
                self._events.put(("status", line))
