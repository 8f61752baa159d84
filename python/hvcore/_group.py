"""Describes a group of ranks that the program names itself, in place of a launcher's variables."""

import operator
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import closing

from . import _core
from ._errors import UsageError

Allgather = Callable[[bytes], Sequence[bytes]]
"""Takes a short string of bytes from this rank, and returns those of all ranks in rank order."""


def describe_group(
    rank: int | None, size: int | None, job: str, address: str, allgather: Allgather | None
) -> _core.Group | None:
    """Returns the group that Communicator's arguments name, or None if they name none.

    With `allgather`, all ranks must call this.
    """
    if rank is None and size is None and not job and not address and allgather is None:
        return None
    if rank is None or size is None:
        raise UsageError("a group that the launcher does not describe needs both `rank` and `size`")
    if not 0 <= operator.index(rank) < operator.index(size):
        raise UsageError(f"rank {rank} is not in a group of {size}")
    if address and allgather is not None:
        raise UsageError("the ranks need one way to meet: give `address` or `allgather`, not both")
    group = _core.Group(rank, size, job, address)
    group.is_one_host = size == 1 or not address
    if allgather is not None and size > 1:
        group.allgather = _checked(allgather, rank, size)
        group.job, group.is_one_host = _probe_hosts(group.allgather, rank)
    return group


def _checked(allgather: Allgather, rank: int, size: int) -> Callable[[bytes], list[bytes]]:
    def checked(own: bytes) -> list[bytes]:
        gathered = list(allgather(own))
        are_bytes = all(isinstance(each, bytes) for each in gathered)
        if len(gathered) != size or not are_bytes or gathered[rank] != own:
            raise UsageError(
                f"the allgather function must return the bytes of all {size} ranks, in rank order; "
                f"on rank {rank} it returned {gathered!r:.200} for {own!r}"
            )
        return gathered

    return checked


def _probe_hosts(allgather: Allgather, rank: int) -> tuple[str, bool]:
    """Returns a new job name, and whether all ranks can share memory.

    Host names would mislead in containers. So each rank tries to reach rank 0 through the kind of
    Unix socket that shared memory is passed over.
    """

    def socket_name(job: bytes) -> bytes:
        return b"\0hvcore/%d/probe/%s" % (os.geteuid(), job)

    own = b"%d-%s" % (rank, secrets.token_hex(16).encode())
    with closing(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as probe:
        probe.bind(socket_name(own))
        job = allgather(own)[0]
        has_reached = probe.connect_ex(socket_name(job)) == 0 if rank != 0 else True
        answers = allgather(b"yes" if has_reached else b"no")
    return job.decode(), set(answers) == {b"yes"}
