"""Keeps a thread's collectives in the order of its program, and keeps track of their failures.

A collective in a compiled function has an ordered effect. JAX passes a token from each such
operation to the next, also from one function to the next, so XLA cannot move, merge or remove them.
Such a function may still be running when its call returns, so an eager collective first waits.

When a compiled collective fails, JAX either raises at once or fails all later functions that take
the token. Which of these happens depends on timing, so the ranks would skip different collectives,
and then match the wrong ones. To prevent that, a rank skips all up to its next `synchronize`.
"""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import jax

# JAX has no public way to declare an effect, or to drop the token of a failed function.
from jax._src import dispatch, effects

from .._communicator import Communicator
from .._errors import CollectiveError
from .._horovod import world
from .._horovod.world import ProcessSet


class _CollectiveEffect(effects.Effect):
    def __repr__(self) -> str:
        # JAX quotes this when it refuses to compile a function for several devices.
        return "hvcore's collectives, which need one CPU device for each rank"


EFFECT = _CollectiveEffect()

for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    # This keeps a derivative's collective on a rank that does not use the result.
    effects.partial_eval_kept_effects,
):
    _kinds.add_type(_CollectiveEffect)

# A traced function holds the rank and the size, which change with the world.
world.after_world_ends.append(jax.clear_caches)

_failures: list[BaseException] = []
"""The error of a compiled collective that `synchronize` has yet to raise. JAX keeps only text."""


@contextmanager
def in_compiled_function(process_set: ProcessSet) -> Iterator[Communicator]:
    """Gives a compiled collective its communicator, and records its failure."""
    if _failures:
        raise CollectiveError(
            f"an earlier collective has failed with {_failures[0]!r}; "
            "call hvd.synchronize() and catch that error before you go on"
        )
    try:
        comm = process_set.communicator()
        try:
            yield comm
        except (KeyboardInterrupt, SystemExit):
            comm.shutdown("it was interrupted")  # The pending call reads memory that XLA now frees.
            raise
    except BaseException as error:
        _failures.append(error)
        raise


def synchronize() -> None:
    """Waits for the collectives in the compiled functions that this thread has called.

    If one has failed, this raises its error once, as an exception of hvcore's. Compiled collectives
    fail from the first error until then. Every eager collective begins with this call.
    """
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        dispatch.runtime_tokens.clear()
        if not _failures:
            raise
    if _failures:
        first = _failures[0]
        _failures.clear()
        raise first


def join(device: int = -1) -> int:
    """Lets the other ranks go on without this one until all have joined, and returns the last.

    `device` is ignored.
    """
    synchronize()
    return world.join()


def remove_process_set(process_set: ProcessSet) -> bool:
    """Ends a process set. Every rank must call this, whether it is a member or not.

    It returns False, and does nothing, for the global set and for a set that has not been added.
    """
    synchronize()
    return world.remove_process_set(process_set)


def shutdown() -> None:
    """Calls `synchronize`, and then ends the world and all process sets."""
    try:
        synchronize()
    finally:
        world.shutdown()


@atexit.register
def _finish() -> None:
    """Lets the collectives that are still running finish, before the communicators shut down.

    If one has failed and `synchronize` has not raised that, the program exits with status 1.
    """
    uncaught = getattr(sys, "last_value", None)
    if uncaught is not None:  # The program has failed, so it must not wait for other ranks.
        for comm in world.communicators():
            comm.shutdown(repr(uncaught))
    try:
        synchronize()
    except (Exception, KeyboardInterrupt) as error:
        if uncaught is None:
            sys.stdout.flush()
            message = f"hvcore: a compiled collective failed: {error!r}"
            print(message, file=sys.stderr, flush=True)
            os._exit(1)
