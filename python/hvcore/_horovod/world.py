"""The world, which is the global communicator of a Horovod script, and its process sets."""

from __future__ import annotations

import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._communicator import (
    Communicator,
    attach_gpu,
    connect_and_attach_later,
    has_nccl,
    raise_unseen_failure,
    uses_gpus,
)
from .._core import Config
from .._errors import CollectiveError, MismatchError, UsageError
from .._membership import Membership

_NOT_INITIALIZED = "hvcore has not been initialized; call hvd.init()"
_NOT_ADMITTED = (
    "this process is a newcomer, which has no other ranks before it calls a function that is "
    "decorated with hvd.elastic.run; move the call there, or skip it if hvd.elastic.is_newcomer()"
)


def _world_ranks_of(mpi_comm: Any) -> list[int]:
    """Returns the ranks in MPI_COMM_WORLD of the members of an mpi4py communicator."""
    mpi = sys.modules["mpi4py.MPI"]
    members = list(range(mpi_comm.Get_size()))
    return list(
        mpi.Group.Translate_ranks(mpi_comm.Get_group(), members, mpi.COMM_WORLD.Get_group())
    )


def _is_mpi_comm(given: object) -> bool:
    return "mpi4py.MPI" in sys.modules and isinstance(given, sys.modules["mpi4py.MPI"].Comm)


class ProcessSet:
    """A subset of the ranks that runs collectives of its own.

    It is made from a list of global ranks or an mpi4py communicator, and can be used once it has
    been passed to `init` or `add_process_set`.
    """

    def __init__(self, ranks_or_comm: Sequence[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm = ranks_or_comm if _is_mpi_comm(ranks_or_comm) else None
        self.ranks: list[int] = sorted(map(int, ranks_or_comm)) if self.mpi_comm is None else []
        self._comm: Communicator | None = None

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self is global_process_set:
            return "global_process_set"
        return _process_set_of, (self.ranks,)

    def size(self) -> int | None:
        """Returns the number of ranks in the set, or None if the set has not been added."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """Returns this rank's index in the set.

        The result is -1 if this rank is not a member, and None if the set has not been added.
        """
        if self.process_set_id is None:
            return None
        return -1 if self._comm is None else self._comm.rank

    def included(self) -> bool | None:
        """Returns whether this rank is a member, or None if the set has not been added."""
        return None if self.process_set_id is None else self._comm is not None

    def communicator(self) -> Communicator:
        """Returns the set's communicator, for what Horovod's interface lacks, such as statistics.

        It raises an error if the set has not been added, or if this rank is not a member.
        """
        if self._comm is not None:
            if self._comm.is_newcomer:
                raise UsageError(_NOT_ADMITTED)
            return self._comm
        if not is_initialized():
            raise CollectiveError(_NOT_INITIALIZED)
        if self.process_set_id is None:
            raise UsageError(f"{self} has not been added; pass it to init or add_process_set")
        raise UsageError(f"rank {rank()} is not in {self}")

    def place_of(self, global_rank: int) -> int:
        """Returns the index in the set of a global rank, which must be a member."""
        if global_rank not in self.ranks:
            raise UsageError(f"root_rank is {global_rank}, which is not in {self}")
        return self.ranks.index(global_rank)

    def _attach(self, number: int, comm: Communicator | None) -> None:
        self.process_set_id, self._comm = number, comm
        _sets[number] = self

    def _detach(self, reason: str = "") -> None:
        if self._comm is not None:
            self._comm.shutdown(reason)
        if self.process_set_id is not None:
            del _sets[self.process_set_id]
        self.process_set_id = self._comm = None


global_process_set = ProcessSet([])
_sets: dict[int, ProcessSet] = {}
_is_homogeneous = True
_can_resize = False
_generation = 0

after_world_ends: list[Callable[[], None]] = []
"""Functions to call when the world is shut down or replaced. They drop calls in progress."""

after_join: list[Callable[[], None]] = []
"""Functions that every rank calls when all have joined. They may communicate."""


def process_set_with_id(process_set_id: int) -> ProcessSet | None:
    return _sets.get(process_set_id)


def _process_set_of(ranks: list[int]) -> ProcessSet:
    """Finds the process set with these ranks when one is unpickled."""
    return next((each for each in _sets.values() if each.ranks == ranks), ProcessSet(ranks))


def _set_world(comm: Communicator) -> None:
    global_process_set.ranks = list(range(comm.size))
    global_process_set._attach(0, comm)


def _compare_host_sizes() -> None:
    global _is_homogeneous
    host_sizes = world().allgather(np.array([local_size()]), name="local_size")
    _is_homogeneous = bool((host_sizes == local_size()).all())


def _connect() -> Communicator:
    config = Config()
    config.average_over_joined = True
    torch = sys.modules.get("torch")
    # torch.cuda.is_available() would start CUDA, after which CUDA_VISIBLE_DEVICES has no effect.
    if has_nccl() and torch is not None and torch.backends.cuda.is_built():
        return connect_and_attach_later(config)
    return Communicator(config)


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Connects to the other ranks, all of which must call this. A second call does nothing.

    If `comm` is a list of ranks or an mpi4py communicator, only those ranks form the world, and
    each other rank forms a world of its own. The `process_sets` are added to the world.

    On a newcomer it returns at once, and the job is not contacted before the elastic function.
    """
    global _can_resize, _generation
    if is_initialized():
        return
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise UsageError(f"process_sets is {process_sets!r}; expected a list or 'dynamic'")
        process_sets = None
    _can_resize, _generation = Membership().can_resize, 0
    launched = _connect()
    if comm is not None:
        members = _world_ranks_of(comm) if _is_mpi_comm(comm) else [int(r) for r in comm]
        members = members or list(range(launched.size))
        members = members if launched.rank in members else [launched.rank]
        launched = launched.split(min(members), members.index(launched.rank)) or launched
    _set_world(launched)
    try:
        if not is_newcomer():
            _compare_host_sizes()
        for each in process_sets or []:
            add_process_set(each)
    except BaseException:
        shutdown()
        raise


def shutdown() -> None:
    """Ends the world and all process sets, so that their pending calls fail.

    It first waits for the collectives that are still on the GPU, and raises if one has failed.
    """
    try:
        for comm in communicators():
            raise_unseen_failure(comm)
    finally:
        for each in list(_sets.values()):
            each._detach()
        for forget in after_world_ends:
            forget()


def communicators() -> list[Communicator]:
    """Returns those of the world and of this rank's process sets, in one order on all ranks."""
    return [each._comm for _, each in sorted(_sets.items()) if each._comm is not None]


def confirm_gpu_work() -> None:
    """Returns only if the collectives on GPUs have succeeded on all ranks, which all call this."""
    for comm in filter(uses_gpus, communicators()):
        comm.synchronize()
        comm.barrier(name="elastic.confirm")


def is_initialized() -> bool:
    """Returns whether `init` has been called, and `shutdown` has not been called since."""
    return 0 in _sets


def world() -> Communicator:
    """Returns the communicator of all ranks. It raises `UsageError` before `init`."""
    if global_process_set._comm is None:
        raise UsageError(_NOT_INITIALIZED)
    return global_process_set._comm


def is_newcomer() -> bool:
    """Returns whether this process is to join a running job, and has not been admitted yet.

    Until then, `rank`, `size` and the like return the launcher's forecasts.
    """
    return world().is_newcomer


def can_resize() -> bool:
    """Returns whether the job can admit newcomers and let ranks leave."""
    world()  # This raises an error before `init`.
    return _can_resize


def stays_alone(process_set: ProcessSet = global_process_set) -> bool:
    """Returns whether the set has one rank for good, so that a graph may leave out collectives."""
    return process_set.size() == 1 and not (_can_resize and process_set is global_process_set)


def generation() -> int:
    """Returns how often the job's ranks have changed. It is 0 on a newcomer until its admission."""
    return _generation


def _subsets() -> list[ProcessSet]:
    return [each for number, each in sorted(_sets.items()) if number != 0]


def _shut_subsets_down(reason: str) -> None:
    for each in _subsets():
        if each._comm is not None:
            each._comm.shutdown(reason)


def replace_world(comm: Communicator, parent_ranks: Sequence[int]) -> None:
    """Makes `comm` the world, without communicating. `complete_world` must follow.

    Each process set keeps those of its members that are among the `parent_ranks`.
    """
    for forget in after_world_ends:
        forget()
    _set_world(comm)
    for each in _subsets():
        each.ranks = [new for new, old in enumerate(parent_ranks) if old in each.ranks]


def shrink_world(reason: str) -> None:
    """Replaces the world by its surviving ranks. `complete_world` must follow."""
    # Another member may be waiting in a process set, and not know of the loss yet.
    _shut_subsets_down(reason)
    survivors = world().shrink()
    replace_world(survivors, survivors.parent_ranks)


@contextmanager
def resizing_world() -> Iterator[Communicator]:
    """Lends the world to a resize, which may change it and fail. `complete_world` must follow."""
    _shut_subsets_down("the job is being resized")
    comm = world()
    before = comm._replacements
    try:
        yield comm
    finally:
        replace_world(comm, range(comm.size) if comm._replacements == before else comm.parent_ranks)


def complete_world() -> None:
    """Connects the process sets of a new world. Every rank must call this.

    The sets are those of rank 0, which is the oldest. A newcomer matches its own by their ids.
    """
    global _generation
    own = [_generation + 1, [(each.process_set_id, each.ranks) for each in _subsets()]]
    first = world().broadcast_bytes(json.dumps(own).encode(), name="elastic.process_sets")
    _generation, pairs = json.loads(first)
    ranks_by_id = dict(pairs)
    for each in _subsets():
        if each.process_set_id not in ranks_by_id:
            each._detach()
    for number, ranks in ranks_by_id.items():
        each = _sets.get(number) or ProcessSet([])
        each.ranks = ranks
        each._attach(number, world().subgroup(ranks) if ranks else None)
    _compare_host_sizes()


def _ranks_in(mpi_comm: Any) -> list[int]:
    """Returns the global ranks of an mpi4py communicator's members. Every rank must call this.

    The ranks have to communicate, because those that are not members hold a null communicator.
    """
    is_member = np.array([bool(mpi_comm)])
    return [int(each) for each in np.flatnonzero(world().allgather(is_member, name="process_set"))]


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Makes a process set usable, and returns it.

    Every rank must call this with the same ranks, whether it is a member or not. A newcomer is not
    a member of the sets that it adds before its admission.
    """
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.process_set_id is not None:
        raise UsageError(f"{added} has been added already")
    if added.mpi_comm is not None:
        added.ranks = _ranks_in(added.mpi_comm)
    comm = None if is_newcomer() else _connect_subset(added.ranks)
    added._attach(next(n for n in itertools.count(1) if n not in _sets), comm)
    return added


def _connect_subset(ranks: list[int]) -> Communicator | None:
    if any(each.ranks == ranks for each in _sets.values()):
        raise UsageError(f"there is a process set of ranks {ranks} already")
    try:
        return world().subgroup(ranks)
    except MismatchError as error:
        raise UsageError(str(error)) from None


def remove_process_set(process_set: ProcessSet) -> bool:
    """Ends a process set. Every rank must call this, whether it is a member or not.

    It returns False, and does nothing, for the global set and for a set that has not been added.
    """
    if not process_set.process_set_id:
        return False
    if not is_newcomer():
        world().barrier(name=f"remove_process_set.{process_set.process_set_id}")
    process_set._detach("its process set was removed")
    return True


def rank() -> int:
    """Returns this process's rank in the world."""
    return world().rank


def size() -> int:
    """Returns the number of ranks in the world."""
    return world().size


def local_rank() -> int:
    """Returns this rank's index among the ranks on its host."""
    return world().local_rank


def local_size() -> int:
    """Returns the number of ranks on this host."""
    return world().local_size


def cross_rank() -> int:
    """Returns this rank's index among the ranks that have the same local rank."""
    return world().cross_rank


def cross_size() -> int:
    """Returns the number of ranks that have the same local rank as this one."""
    return world().cross_size


def is_homogeneous() -> bool:
    """Returns whether all hosts have the same number of ranks."""
    return _is_homogeneous


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until all ranks of the process set have called this.

    It first waits for the set's collectives that are still on a GPU, and raises if one has failed.
    On a newcomer it does nothing, since the job has passed that point of the script.
    """
    if is_initialized() and is_newcomer():
        return
    raise_unseen_failure(process_set.communicator())
    process_set.communicator().barrier()


def join(device: int = -1) -> int:
    """Lets the other ranks go on without this one until all have joined, and returns the last.

    `device` matters only if this rank has made no call with CUDA tensors. It is the GPU on which
    the rank takes part in such calls of the others, and defaults to PyTorch's current device.
    """
    torch = sys.modules.get("torch")
    if device < 0 and torch is not None and torch.cuda.is_initialized():
        device = torch.cuda.current_device()
    if device >= 0:
        attach_gpu(global_process_set.communicator(), device)
    last = global_process_set.communicator().join()
    for catch_up in after_join:
        catch_up()
    return last


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Starts writing a Chrome trace of all ranks. Every rank must call this.

    `mark_cycles` is ignored, because hvcore has no cycles.
    """
    world().start_timeline(file_path)


def stop_timeline() -> None:
    """Completes and closes the trace. Every rank must call this."""
    world().stop_timeline()
