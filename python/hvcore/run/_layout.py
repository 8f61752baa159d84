"""Works out the place of each rank in a job, from the hosts on which the ranks run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """Where a rank stands in its job. Its cross rank counts the ranks that have its local rank."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    host_index: int
    host_count: int
    host_name: str


def lay_out(hosts: Sequence[str], local_ranks: Sequence[int] | None = None) -> list[Place]:
    """Returns the places of a job in which rank `r` runs on `hosts[r]`.

    Without `local_ranks`, the ranks of each host are numbered in order.
    """
    local_ranks = _count_repeats(hosts) if local_ranks is None else local_ranks
    cross_ranks = _count_repeats(local_ranks)
    local_sizes, cross_sizes = Counter(hosts), Counter(local_ranks)
    host_indexes = {host: index for index, host in enumerate(local_sizes)}
    return [
        Place(
            rank=rank,
            size=len(hosts),
            local_rank=local_ranks[rank],
            local_size=local_sizes[host],
            cross_rank=cross_ranks[rank],
            cross_size=cross_sizes[local_ranks[rank]],
            host_index=host_indexes[host],
            host_count=len(host_indexes),
            host_name=host,
        )
        for rank, host in enumerate(hosts)
    ]


def _count_repeats(items: Sequence[object]) -> list[int]:
    """Returns, for each item, how many earlier ones are equal to it."""
    seen: Counter[object] = Counter()
    repeats = []
    for item in items:
        repeats.append(seen[item])
        seen[item] += 1
    return repeats
