"""Removes placement groups at moments when Ray is not placing them.

Ray places a group in two steps, prepare and commit. If the group is removed between them, its node
loses the group's resources until the node restarts. Ray tries about once a second to place a
waiting group, so the best moment to remove one is soon after an attempt has failed.
"""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

# These are seconds.
_TIME_TO_ANSWER = 3.0
_POLLING_INTERVAL = 0.01
# Ray shows when an attempt starts, but not when it fails. So an attempt counts as failed if the
# group is still waiting this much later. Ray starts no further attempt for at least 0.15 s.
_TIME_TO_PREPARE = 0.1


class Attempts:
    """Follows Ray's attempts to place one group."""

    def __init__(self) -> None:
        self._count: int | None = None
        self._failed_at = math.inf

    def have_answer(self, table: Mapping[str, Any], now: float) -> bool:
        """Takes the group's current table. Returns whether it is placed, gone or newly refused."""
        if not table or table["state"] in ("CREATED", "REMOVED"):
            return True
        # The first attempt may overlook resources that have just come free, so it is never new.
        count = max(table["stats"]["scheduling_attempt"], 1)
        if count != self._count:
            # Ray tries an infeasible group again only when the cluster gains a node.
            if self._count is not None or table["stats"]["scheduling_state"] == "INFEASIBLE":
                self._failed_at = now + _TIME_TO_PREPARE
            self._count = count
        return table["state"] != "PREPARED" and now >= self._failed_at


def await_answers(groups: Iterable[PlacementGroup]) -> Iterator[PlacementGroup]:
    """Yields each group as soon as Ray has placed it, or has failed at a new attempt.

    After _TIME_TO_ANSWER, it yields the groups that are left. It stops if Ray is shut down.
    """
    deadline = time.monotonic() + _TIME_TO_ANSWER
    waiting = {group: Attempts() for group in groups}
    while waiting:
        for group, attempts in list(waiting.items()):
            if not ray.is_initialized():
                return
            table = ray.util.placement_group_table(group)
            now = time.monotonic()
            if attempts.have_answer(table, now) or now > deadline:
                del waiting[group]
                yield group
        if waiting:
            time.sleep(_POLLING_INTERVAL)


def remove_groups(groups: Iterable[PlacementGroup]) -> None:
    """Removes the groups. This takes about a second if any of them is waiting for room."""
    for group in await_answers(groups):
        ray.util.remove_placement_group(group)
