"""The loop that calls a training function again whenever the ranks change."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Concatenate, NoReturn, ParamSpec, TypeVar

import numpy as np

from ..._errors import CollectiveError, CollectiveTimeoutError, PeerError, UsageError
from ..._membership import Membership
from .. import world as worlds
from ..newcomer import check_skipped_broadcasts
from ..world import confirm_gpu_work, is_newcomer, world
from . import handover
from .pickling import Bytes
from .state import HostsUpdatedInterrupt, ObjectState, State, host_checks

AnyState = TypeVar("AnyState", bound=State)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NO_COMMIT = -1
_REAL_PROGRESS = 10  # A script may commit a restored step again, so a few commits prove nothing.
_DEADLOCK = "no rank was lost, and the job keeps failing without progress"

_wants_to_leave = threading.Event()


def request_leave() -> None:
    """Makes this rank leave the job at the next commit, where it raises `hvcore.LeftJob`.

    The other ranks go on without a rollback. A signal handler or another thread may call this.
    """
    if not worlds.can_resize():
        raise UsageError("a rank can leave only a job that can grow; set HVCORE_GROWTH")
    _wants_to_leave.set()


class _Loop:
    """One call of an elastic function."""

    def __init__(self, state: State, function_name: str) -> None:
        self._state = state
        # A newcomer that is in another elastic function would train the wrong thing.
        lines = {"the elastic function": function_name, **state._outline()}
        # An array may grow during training, so only its form at the state's construction counts.
        lines |= {f"the initial {path}": form for path, form in state._initial_arrays.items()}
        model = "\n".join(f"{part}: {text or 'present'}" for part, text in sorted(lines.items()))
        should_leave = _wants_to_leave.is_set if worlds.can_resize() else None
        self._membership = Membership(model, should_leave=should_leave)
        if self._is_too_small():
            raise UsageError(f"the job has {world().size} ranks, fewer than HVCORE_MIN_SIZE")
        self._has_commit = not is_newcomer()
        # A script's own save may rely on its sync, or overwrite a file that its sync reads.
        self._is_first_save_deferred = not is_newcomer() and state._is_customized("save")
        self._is_resize_due = False
        self._recoveries = 0
        self._unjudged_stall: CollectiveError | None = None
        self._commit_at_last_stall: int | None = None
        self._has_given_up = False

    def run(self, train: Callable[[], Result]) -> Result:
        prepare: Callable[[], None] = self._state.sync
        if is_newcomer():
            self._enter()
            prepare = self._go_on
        elif not self._is_first_save_deferred:
            # A loss in the first sync must not undo what the script has set since the last save.
            self._state.save()
        while True:
            try:
                prepare()
                if self._is_first_save_deferred:
                    self._state.save()
                    self._is_first_save_deferred = False
                while self._settle():
                    self._resize()
                return self._attempt(train)
            except HostsUpdatedInterrupt as interrupt:
                restart = functools.partial(self._restart, interrupt.skip_sync)
                prepare = self._resize if self._is_resize_due else restart
            except (PeerError, CollectiveTimeoutError) as cause:
                if self._has_given_up or not world().can_shrink():
                    raise
                self._shrink(cause)
                prepare = functools.partial(self._go_on, needs_sync=True)

    def _attempt(self, train: Callable[[], Result]) -> Result:
        if self._membership.can_resize:
            host_checks[id(self._state)] = self._check
        try:
            result = train()
        finally:
            host_checks.pop(id(self._state), None)
        confirm_gpu_work()
        self._flush()
        # The last call may have failed on another rank, which needs this one to recover.
        world().barrier(name="elastic.end")
        self._membership.finish()
        return result

    def _flush(self) -> None:
        if isinstance(self._state, ObjectState):
            self._state._write_commit()

    def _is_too_small(self) -> bool:
        """A job that can resize is never too small, because it waits for newcomers."""
        return not self._membership.can_resize and world().size < self._membership.min_size

    def _settle(self) -> bool:
        if world().size < self._membership.min_size:
            self._flush()  # The job may end while it waits for newcomers.
        return self._membership.settle(world())

    def _check(self) -> bool:
        self._is_resize_due = self._membership.check(world())
        return self._is_resize_due

    def _restart(self, skip_sync: bool) -> None:
        self._state.on_reset()
        if not skip_sync:
            self._state.sync()

    def _enter(self) -> None:
        check_skipped_broadcasts(self._state._keys_of_contents())
        self._membership.enter(world(), self._load)
        worlds.replace_world(world(), [])

    def _load(self, packed: Bytes) -> None:
        self._has_commit = handover.unpack(packed, self._state)

    def _resize(self) -> None:
        self._is_resize_due = False
        # The state may have changed since the last commit, and no work is to be lost.
        confirm_gpu_work()
        self._state.save()
        self._flush()  # If rank 0 leaves, the directory belongs to the next rank 0 from then on.
        with worlds.resizing_world() as comm:
            self._membership.resize(comm, lambda: handover.pack(self._state).data)
        self._go_on()

    def _shrink(self, cause: CollectiveError) -> None:
        """Replaces the world by the survivors and restores the state, or raises `cause`."""
        self._is_resize_due = False
        membership, before = self._membership, world().size
        if self._recoveries >= membership.max_resets:
            self._give_up(cause, f"HVCORE_MAX_RESETS is {membership.max_resets}")
        worlds.shrink_world(str(cause))
        if self._is_too_small():
            self._give_up(cause, f"HVCORE_MIN_SIZE is {membership.min_size}")
        is_stall = len(world().parent_ranks) == before
        if is_stall and self._unjudged_stall is not None:
            self._give_up(cause, _DEADLOCK)  # The ranks cannot even compare their commits.
        self._unjudged_stall = cause if is_stall else None
        self._recoveries += 1
        if self._has_commit and not self._is_first_save_deferred:
            self._state.restore()

    def _go_on(self, needs_sync: bool = False) -> None:
        """Follows each change of the world, and gives all ranks the newest state.

        A rank may come here from an admission or a resize while another comes from a loss, so all
        make the same collectives.
        """
        state = self._state
        worlds.complete_world()
        # A script's callback may set something in a way that only the older ranks can get right.
        has_callbacks = bool(state._reset_callbacks) or state._is_customized("reset", "on_reset")
        needs_sync = needs_sync or has_callbacks or not handover.portable(state)
        number = state._commit_number if self._has_commit else _NO_COMMIT
        own = [number, needs_sync or not self._has_commit, self._recoveries]
        numbers, needs, recoveries = world().allgather(np.array([own]), name="elastic.commits").T
        self._recoveries = int(recoveries.max())
        self._judge_stall(int(numbers.max()))

        known = handover.portable(state)
        root = 0 if known is None else int(numbers.argmax())
        if numbers[root] == _NO_COMMIT:
            raise CollectiveError("the ranks that had the state were lost before they passed it on")
        state.on_reset()
        if known is not None and root != 0:
            known._sync_from(root)
        elif needs.any():
            state.sync()
        if not self._has_commit:  # A script's own sync need not save.
            state.save()
            state._commit_number, self._has_commit = int(numbers[root]), True

    def _judge_stall(self, newest_commit: int) -> None:
        """Ends the job if it has failed twice in a row without a loss and without progress."""
        cause, self._unjudged_stall = self._unjudged_stall, None
        previous = self._commit_at_last_stall
        self._commit_at_last_stall = None if cause is None else newest_commit
        if cause is None or previous is None or newest_commit - previous >= _REAL_PROGRESS:
            return
        # A rank that had yet to reach the verdict would take this one for lost, and go on.
        with contextlib.suppress(PeerError):
            world().barrier(name="elastic.deadlock")
        self._give_up(cause, _DEADLOCK)

    def _give_up(self, cause: CollectiveError, reason: str) -> NoReturn:
        self._has_given_up = True
        cause.args = (f"{cause} (not going on: {reason})",)
        world().shutdown(cause.args[0])
        raise cause


def run(
    func: Callable[Concatenate[AnyState, Arguments], Result],
) -> Callable[Concatenate[AnyState, Arguments], Result]:
    """Decorates a training function, whose first argument is a `State`, to make it elastic.

    The result syncs the state and calls `func`. If a rank is lost, the survivors return to their
    newest commit and call `func` again. If ranks come or go at a commit, all call `func` again with
    the state as it is. Every rank must call the result. On a rank that leaves, it raises
    `hvcore.LeftJob`, which ends the process with status 0.
    """

    @functools.wraps(func)
    def wrapper(state: AnyState, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        loop = _Loop(state, getattr(func, "__name__", "unnamed"))
        return loop.run(lambda: func(state, *args, **kwargs))

    return wrapper
