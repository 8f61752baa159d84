"""Removes placement groups at moments when Ray is not placing them.

Ray places a group in two steps, prepare and commit. If the group is removed between them, its node
loses the group's resources until the node restarts. Ray tries again about once a second to place a
waiting group, so the safe moment to remove one is just after Ray has refused it.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

# These are seconds.
_TIME_TO_ANSWER = 5.0
_POLLING_INTERVAL = 0.01


def await_answers(groups: Iterable[PlacementGroup]) -> Iterator[PlacementGroup]:
    """Yields each group as soon as Ray has placed it, or has refused it once more.

    After _TIME_TO_ANSWER, it yields the groups that are left. It stops if Ray is shut down.
    """
    deadline = time.monotonic() + _TIME_TO_ANSWER
    waiting, first_attempts = list(groups), dict[PlacementGroup, int]()
    while waiting:
        is_late = time.monotonic() > deadline
        for group in list(waiting):
            if not ray.is_initialized():  # The groups have ended, and a call would start a cluster.
                return
            table = ray.util.placement_group_table(group)
            if not table:  # The group belonged to a cluster that has been shut down.
                waiting.remove(group)
                continue
            first_attempt = first_attempts.setdefault(group, table["stats"]["scheduling_attempt"])
            if is_late or _is_answered(table, first_attempt):
                waiting.remove(group)
                yield group
        if waiting:
            time.sleep(_POLLING_INTERVAL)


def remove_groups(groups: Iterable[PlacementGroup]) -> None:
    """Removes the groups. This takes about a second if any of them is waiting for room."""
    for group in await_answers(groups):
        ray.util.remove_placement_group(group)


def _is_answered(table: Mapping[str, Any], first_attempt: int) -> bool:
    progress = table["stats"]["scheduling_state"]
    # Ray tries an infeasible group again only when the cluster gains a node.
    if table["state"] in ("CREATED", "REMOVED") or progress == "INFEASIBLE":
        return True
    has_tried_again = int(table["stats"]["scheduling_attempt"]) > first_attempt
    return has_tried_again and progress not in ("QUEUED", "SCHEDULING_STARTED")
