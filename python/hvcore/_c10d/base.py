"""What all methods of the backend have in common: the communicator, and how a call is made."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor
from torch._C._distributed_c10d import Backend as TorchBackend

from .. import _core
from .._calls.base import identity
from .._errors import Error, UsageError
from . import NAME
from .bootstrap import connect
from .work import Backlog, Work

Self = TypeVar("Self", bound="BackendBase")
Arguments = ParamSpec("Arguments")

_FOR_EVER = timedelta(days=3650)

_backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()
os.register_at_fork(after_in_child=_backlogs.clear)


@atexit.register
def _finish_collectives() -> None:
    """Completes the calls that other ranks may be waiting for, before the communicators end.

    The program may be exiting with an error, so it waits only briefly.
    """
    if getattr(sys, "last_value", None) is None:
        for backlog in list(_backlogs):
            backlog.collect(backlog.snapshot(), timedelta(seconds=5))


def collective(
    method: Callable[Concatenate[Self, Arguments], Work | None],
) -> Callable[Concatenate[Self, Arguments], Work | None]:
    """Counts a collective, and tells the other ranks if this one cannot make it.

    Calls match by their order, so the other ranks would otherwise match theirs with the next one.
    """

    @functools.wraps(method)
    def make(self: Self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Work | None:
        self._collectives += 1
        try:
            return method(self, *args, **kwargs)
        except Error:
            raise  # The core has told them.
        except Exception as error:
            reason = f"{method.__name__}: {error}"
            self._submitters[True].refuse(reason)
            if isinstance(error, ValueError):
                raise UsageError(reason) from None
            raise

    return make


class BackendBase(TorchBackend):
    """One rank's part of a process group. Every `opts` is one of PyTorch's option classes."""

    def __init__(self, group: Any, _backend_options: object = None) -> None:
        super().__init__(group.group_rank, group.group_size)
        self._rank: int = group.group_rank
        self._size: int = group.group_size
        self._options = TorchBackend.Options(NAME, group.timeout)
        self._options.global_ranks_in_group = group.global_ranks_in_group
        timeout = group.timeout or _FOR_EVER
        self._comm = connect(
            group.store, self._rank, self._size, timeout, group.global_ranks_in_group
        )
        self._backlog = Backlog()
        self._collectives = 0
        self._message_submitter = self._comm._submitter.with_options(
            False, _FOR_EVER.total_seconds(), ""
        )
        self.set_timeout(timeout)
        _backlogs.add(self._backlog)

    @property
    def options(self) -> TorchBackend.Options:
        return self._options

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the time limit of later calls."""
        self._options._timeout = timeout
        self._timeout = (timeout or _FOR_EVER).total_seconds()
        self._submitters = {
            is_async: self._comm._submitter.with_options(not is_async, self._timeout, "")
            for is_async in (False, True)
        }

    def shutdown(self) -> None:
        """Ends the group, after the collectives that the other ranks may still be waiting for."""
        error = sys.exc_info()[1]
        if error is None:
            self._backlog.collect(self._backlog.snapshot())
        self._comm.shutdown("" if error is None else repr(error))

    def abort(self) -> None:
        self._comm.shutdown("it aborted the process group")

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """Does nothing, because all ranks count from zero."""

    def _submitter(self, opts: Any, summary: str = "") -> _core.Submitter:
        """Returns the submitter for a collective. The ranks must agree on the `summary`."""
        is_async = opts.asyncOp
        timeout = opts.timeout.total_seconds()  # It is negative unless the caller has set it.
        if timeout <= 0 and not summary:
            return self._submitters[is_async]
        timeout = timeout if timeout > 0 else self._timeout
        return self._comm._submitter.with_options(not is_async, timeout, summary)

    def _work(
        self, call: _core.Call, outputs: list[Tensor], finish: Callable[[Any], Any] = identity
    ) -> Work | None:
        """Returns the Work of a collective. `finish` completes the outputs from its result.

        A blocking call that has finished needs no Work, which would take a third of its time.
        """
        if call.has_finished:
            try:
                finish(call.wait())
            except Error:
                raise
            except Exception as error:  # collective() must not take this for a call never made.
                raise UsageError(f"cannot write the result: {error}") from error
            return None
        work = Work(self._comm._request("", call, finish), outputs)
        self._backlog.add(work)
        return work
