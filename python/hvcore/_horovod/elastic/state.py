"""The base classes of the state that an elastic job commits, restores and syncs."""

import copy
import os
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from typing import Any

from ..._errors import Error, UsageError
from ..world import confirm_gpu_work, rank
from . import pickling
from .commit_files import CommitFiles


class HostsUpdatedInterrupt(RuntimeError):
    """Makes `run` call the training function again, without restoring the state.

    A commit raises this on all ranks when ranks are about to come or go. A script may also raise it
    on all ranks, and the state is then synced unless `skip_sync` is true.
    """

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__()
        self.skip_sync = skip_sync


before_commit: list[Callable[[], None]] = []
"""Functions that wait for a framework's collectives, and raise if one has failed."""

host_checks: dict[int, Callable[[], bool]] = {}
"""For the `id` of each state that `run` is training, a collective that says if a resize is due."""


class State:
    """The base class of training state that is saved at a commit, and restored after a loss.

    A subclass implements `save`, `restore` and `sync`. `bcast_object` is a function that replaces
    `broadcast_object` in `ObjectState.sync`. `get_rank` is ignored.
    """

    _commit_number = 0

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] | None = None,
        get_rank: Callable[[], int] | None = None,
    ) -> None:
        self._bcast_object = bcast_object
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions that every rank calls after each change of the set of ranks."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Calls `reset` and then the callbacks. `run` calls this after each change of the ranks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Saves the state, so that training can return to it, and calls `check_host_updates`.

        Every rank must call this if the job can grow, or has made calls on GPUs.
        """
        for wait in before_commit:
            wait()
        confirm_gpu_work()
        self.save()
        self._count_commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raises `HostsUpdatedInterrupt` on all ranks if ranks are waiting to come or go.

        Every rank must call this if the job can grow. It does nothing in other jobs, and for a
        state that is not the argument of a running elastic function.
        """
        is_resize_due = host_checks.get(id(self))
        if is_resize_due is not None and is_resize_due():
            raise HostsUpdatedInterrupt

    def save(self) -> None:
        """Keeps a copy of the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Overwrites the state with the saved copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0. Every rank must call this."""
        raise NotImplementedError

    def reset(self) -> None:
        """Lets a subclass adapt to a new number of ranks. It does nothing by default."""

    def _count_commit(self) -> None:
        self._commit_number += 1

    def _outline(self) -> dict[str, str | None]:
        """Describes what the states of all ranks must have in common."""
        return {}

    def _keys_of_contents(self) -> set[Hashable]:
        """Identifies the tensors and optimizers in the state, as `skip_broadcast` wants them."""
        return set()

    def _is_customized(self, *methods: str) -> bool:
        """Returns whether the script has replaced one of hvcore's `methods`."""
        modules = [getattr(getattr(self, name), "__module__", None) or "" for name in methods]
        return not all(module.startswith("hvcore.") for module in modules)


class ObjectState(State):
    """State that consists of its keyword arguments, which become attributes.

    A commit saves deep copies of them.
    """

    _files: CommitFiles | None = None
    _has_synced = False

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] | None = None,
        get_rank: Callable[[], int] | None = None,
        **values: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved = copy.deepcopy(values)
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the state has no {name!r}; pass it to the constructor")

    def write_commits_to(
        self,
        directory: str | os.PathLike[str],
        *,
        disk_interval: timedelta | float = 0,
        keep_on_disk: int = 2,
    ) -> None:
        """Makes rank 0 write its commits to `directory`, and the first sync resume from there.

        A commit is written only if `disk_interval` seconds have passed since the last write, and
        the newest `keep_on_disk` files are kept. The files are read with pickle, so whoever can
        write to the directory can run code in the job.
        """
        if self._has_synced:
            raise UsageError("write_commits_to must be called before the first sync")
        self._require_portable()
        self._files = CommitFiles(directory, disk_interval, keep_on_disk)
        self._commit_number = 0

    def commit_count(self) -> int:
        """Returns the number of commits so far, including those of earlier runs."""
        return self._commit_number

    def flush(self) -> None:
        """Writes the last commit to disk if `disk_interval` has held it back."""
        self._write_commit()

    def save(self) -> None:
        self._saved = copy.deepcopy(self._values())

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved))

    def sync(self) -> None:
        """Gives every rank the state of rank 0, and saves it. Every rank must call this.

        After `write_commits_to`, the first sync gives them the newest commit on disk, if any.
        """
        self._sync_from(0)

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved}

    def _outline(self) -> dict[str, str | None]:
        return {f"the attribute {name!r}": None for name in self._saved}

    def _is_portable(self) -> bool:
        """Returns whether hvcore knows all of the state, and so can take it from any source.

        A script's own `sync` can take a state only from rank 0's live objects.
        """
        return self._bcast_object is None and not self._is_customized("save", "restore", "sync")

    def _require_portable(self) -> None:
        if not self._is_portable():
            raise UsageError(
                "a state with its own save, restore, sync, bcast_object or handler cannot be kept "
                "on disk; pass its contents as keyword arguments"
            )

    def _export_commit(self) -> dict[str, Any]:
        """Returns the last commit in a form that can be pickled. It copies nothing large."""
        return {"values": self._saved}

    def _import_commit(self, exported: dict[str, Any]) -> None:
        """Takes the exported commit of a state with the same outline as the last commit."""
        self._saved = exported["values"]

    def _resume(self, number: int, exported: dict[str, Any]) -> None:
        """Goes on from commit `number` of another process."""
        self._import_commit(exported)
        self.restore()
        self._commit_number, self._has_synced = number, True

    def _broadcast(self, root: int) -> None:
        """Overwrites the state with that of rank `root`."""
        if self._bcast_object is None:
            vars(self).update(pickling.broadcast(self._values(), root, "elastic.values"))
            if rank() != root:  # A tensor that lies in the received bytes could not be resized.
                vars(self).update(copy.deepcopy(self._values()))
        else:
            vars(self).update(self._bcast_object(self._values()))

    def _sync_from(self, root: int) -> None:
        number = self._commit_number if self._bcast_object else self._announce_commit(root)
        self._broadcast(root)
        confirm_gpu_work()
        self.save()
        self._commit_number, self._has_synced = number, True

    def _announce_commit(self, root: int) -> int:
        """Returns the number of the root's commit, which at the start of a job comes from disk.

        If the disk is unusable, all ranks raise the error. Otherwise the others would go on alone.
        """
        outcome: int | Error
        try:
            if rank() == root and self._files is not None and not self._has_synced:
                self._read_commit(self._files)
            outcome = self._commit_number
        except Error as problem:
            outcome = problem
        outcome = pickling.broadcast(outcome, root, "elastic.commit")
        if isinstance(outcome, Error):
            raise outcome
        return int(outcome)

    def _read_commit(self, files: CommitFiles) -> None:
        found = files.read(self._outline())
        try:
            if found is not None:
                self._resume(*found)
        except Exception as error:
            raise UsageError(f"cannot resume from the newest commit on disk: {error!r}") from error

    def _count_commit(self) -> None:
        # A commit that is made before the disk has been read must not look newer than those there.
        if self._has_synced or self._files is None:
            super()._count_commit()
        if self._files is not None and self._files.is_due():
            self._write_commit()

    def _write_commit(self) -> None:
        if self._files is not None and self._has_synced and rank() == 0:
            self._require_portable()
            self._files.write(self._commit_number, self._outline(), self._export_commit)
