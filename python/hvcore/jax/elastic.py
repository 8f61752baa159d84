"""Elastic training with JAX, which goes on from its last commit when ranks are lost."""

import functools
from collections.abc import Callable
from typing import Concatenate

from .._horovod import elastic
from .._horovod.elastic import (
    AnyState,
    Arguments,
    HostsUpdatedInterrupt,
    ObjectState,
    Result,
    State,
    is_newcomer,
    request_leave,
)
from ._order import synchronize

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "is_newcomer", "request_leave", "run"]

# An array that JAX is still computing may turn out to hold an error, and must not be committed.
elastic.before_commit.append(synchronize)


def run(
    func: Callable[Concatenate[AnyState, Arguments], Result],
) -> Callable[Concatenate[AnyState, Arguments], Result]:
    """Decorates a training function, whose first argument is a `State`, so that it survives losses.

    The result syncs the state and calls `func`. If a rank is lost, eagerly or under `jit`, the
    survivors restore their last commit, sync again and call `func` again. Every rank must call the
    result.
    """

    @functools.wraps(func)
    def train(state: AnyState, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return func(state, *args, **kwargs)
        finally:
            synchronize()  # This replaces the error of a compiled function by hvcore's own.

    return elastic.run(train)
