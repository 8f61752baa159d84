"""Carries a function to the ranks, and each rank's result or exception back to the caller."""

import io
import linecache
import marshal
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle

from .._errors import CollectiveError, CollectiveTimeoutError, Error, PeerError, UsageError

# A rank that hvrun starts writes its pickled Outcome to this file.
OUTCOME_VARIABLE = "HVRUN_OUTCOME_FILE"
OUTCOME_FILE = "outcome"


class RankError(Error):
    """A rank of a job failed. The message has its traceback, if it raised an exception.

    `rank` is that rank, or None if the job failed as a whole. `__cause__` is the rank's exception,
    if that could be pickled.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


@dataclass(frozen=True)
class Outcome:
    """How a call ended on one rank. An Outcome can always be pickled and unpickled."""

    value: bytes | None  # This is the pickled result or exception, if there is one.
    traceback: str | None = None  # This is None if the function returned.
    is_secondary: bool = False  # The rank only noticed that another rank had failed.

    @property
    def has_failed(self) -> bool:
        return self.traceback is not None

    def result(self, rank: int) -> Any:
        """Returns the function's result, or raises the RankError that describes its failure."""
        if self.has_failed:
            raise self.error(rank)
        assert self.value is not None
        try:
            return pickle.loads(self.value)
        except Exception as error:
            message = f"the result of rank {rank} cannot be unpickled here: {error!r}"
            raise RankError(message, rank) from error

    def error(self, rank: int) -> RankError:
        error = RankError(f"rank {rank} raised an exception:\n\n{self.traceback}", rank)
        with suppress(Exception):  # The message says all that matters.
            error.__cause__ = pickle.loads(self.value or b"")
        return error


class _CallPickler(cloudpickle.CloudPickler):
    """Keeps the file name of code, which cloudpickle may drop, so that tracebacks show it."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return _load_code, (sys.implementation.cache_tag, marshal.dumps(value))
        return super().reducer_override(value)


def _load_code(interpreter: str, data: bytes) -> Any:
    if interpreter != sys.implementation.cache_tag:
        own = sys.implementation.cache_tag
        raise UsageError(f"the function was compiled by {interpreter}, but this rank runs {own}")
    return marshal.loads(data)


def pack_call(
    function: Callable[..., Any],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> bytes:
    """Pickles the call `function(*args, **kwargs)`, or raises a UsageError."""
    if not callable(function):
        raise UsageError(f"the ranks need a function to call, not {type(function).__name__}")
    call = (function, () if args is None else tuple(args), dict(kwargs or {}), _cell_sources())
    try:
        with io.BytesIO() as file:
            _CallPickler(file).dump(call)
            return file.getvalue()
    except Exception as error:
        raise UsageError(
            f"the function, its arguments or a variable that it uses cannot be pickled: {error}; "
            "make such an object inside the function"
        ) from error


def evaluate(call: bytes) -> Outcome:
    """Makes a call that pack_call() has pickled. SystemExit and KeyboardInterrupt propagate."""
    try:
        function, args, kwargs, sources = pickle.loads(call)
        del call  # The arguments may be large.
        linecache.cache.update(sources)
        return Outcome(pickled_result(function(*args, **kwargs)))
    except Exception as error:
        return outcome_of_error(error)


def read_outcome(data: bytes) -> Outcome:
    outcome = pickle.loads(data)
    assert isinstance(outcome, Outcome)
    return outcome


def first_error(outcomes: Mapping[int, Outcome]) -> RankError | None:
    """Returns the error of the first rank that failed by itself, or else of the first that failed.

    `outcomes` maps ranks to their outcomes, in the order in which they arrived.
    """
    failed = [rank for rank, outcome in outcomes.items() if outcome.has_failed]
    if not failed:
        return None
    rank = min(failed, key=lambda each: outcomes[each].is_secondary)
    return outcomes[rank].error(rank)


def _cell_sources() -> dict[str, Any]:
    """Returns the code of a notebook's cells, which tracebacks and `inspect` find in no file."""
    entries = linecache.cache.copy().items()
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}


def pickled_result(result: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:
        raise pickle.PicklingError(
            f"the function returned a {type(result).__name__} that cannot be pickled: {error}"
        ) from error


def outcome_of_error(error: Exception) -> Outcome:
    assert error.__traceback__ is not None
    frames = error.__traceback__.tb_next  # The first frame is that of evaluate().
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    value = None
    with suppress(Exception):
        value = cloudpickle.dumps(error)
    return Outcome(value, text, is_about_another_rank(error))


def is_about_another_rank(error: Exception) -> bool:
    # Horovod's interface raises its own exception from hvcore's.
    original = error if isinstance(error, CollectiveError) else error.__cause__
    return isinstance(original, PeerError | CollectiveTimeoutError)
