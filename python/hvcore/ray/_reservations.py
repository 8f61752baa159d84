"""Reserves the slots of an elastic job, with a placement group for each."""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from ..run._decision import Slot
from ..run._limits import Limits
from ._groups import await_answers, remove_groups
from ._settings import Resources

# The job asks at once for at most this many slots that the cluster does not have yet.
_MOST_NEW_SLOTS = 64


class _Request(NamedTuple):
    """Asks for a slot on `host`, or else on any node whose id is not among the `excluded`."""

    host: str | None = None
    excluded: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Reservation:
    group: PlacementGroup
    node_id: str


class Reservations:
    """The slots that Ray has granted to a job, and the requests for more.

    A placement group cannot change its size, so each has one bundle. With `may_add_nodes`, some
    requests name no host. Ray's autoscaler adds nodes for those. Any thread may call release(),
    but the other methods belong to one thread at a time.
    """

    def __init__(self, resources: Resources, limits: Limits, may_add_nodes: bool) -> None:
        self._resources = resources
        self._max_size = limits.max_size
        self._autoscaling_target = (limits.max_size or limits.min_size) if may_add_nodes else 0
        self._held: dict[Slot, _Reservation] = {}
        self._pending: dict[PlacementGroup, _Request] = {}
        self._lock = threading.Lock()
        # update() sets these.
        self._permitted: Sequence[Slot] = ()
        self._addresses: dict[str, str] = {}  # This has the live nodes, by their ids.

    @property
    def slots(self) -> list[Slot]:
        return list(self._held)

    def group_of(self, slot: Slot) -> PlacementGroup:
        return self._held[slot].group

    @property
    def groups(self) -> set[PlacementGroup]:
        return {each.group for each in self._held.values()}

    def update(
        self, hosts: Mapping[str, int], permitted: Sequence[Slot], occupied: Collection[Slot]
    ) -> None:
        """Reserves `permitted` slots of the `hosts` up to the maximum, and frees the others.

        It keeps the `occupied` ones, because removing a placement group kills its actor. If it
        changes its requests, it waits for Ray's answers, which may take a few seconds.
        """
        with self._lock:
            self._permitted = permitted
            self._addresses = {
                node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]
            }
            self._free_unwanted(occupied)
            for group in list(self._pending):
                self._collect(group)
            if Counter(self._pending.values()) != Counter(self._standing_requests(hosts)):
                self._renew_requests(hosts)

    def release(self) -> None:
        """Frees all slots and withdraws all requests. If it is interrupted, call it again."""
        with self._lock:
            remove_groups(self._pending)  # These go first, or Ray would grant them the freed slots.
            remove_groups(self.groups)
            self._pending, self._held = {}, {}

    def _spare(self) -> list[Slot]:
        return [slot for slot in self._permitted if slot not in self._held]

    def _usable_count(self) -> int:
        return len(self._permitted) - len(self._spare())

    def _missing(self) -> int:
        """Returns how many more slots the job can use."""
        return max((self._max_size or len(self._permitted)) - self._usable_count(), 0)

    def _standing_requests(self, hosts: Mapping[str, int]) -> list[_Request]:
        """Returns the requests that should wait in Ray until there is room."""
        spare = self._spare()
        shortfall = self._autoscaling_target - self._usable_count()
        if shortfall <= 0:
            return [_Request(host) for host, _ in spare] if self._missing() else []
        # Ray would grant the free slots of a blacklisted host again and again.
        held = Counter(host for host, _ in self._held)
        barred = {host for host in hosts if held[host] < hosts[host]} - {host for host, _ in spare}
        excluded = sorted(node for node, host in self._addresses.items() if host in barred)
        return [_Request(excluded=tuple(excluded))] * min(shortfall, len(spare) + _MOST_NEW_SLOTS)

    def _free_unwanted(self, occupied: Collection[Slot]) -> None:
        alive = [slot for slot, each in self._held.items() if each.node_id in self._addresses]
        usable = sorted(set(alive).intersection(self._permitted), key=lambda s: s not in occupied)
        kept = set(alive).intersection(occupied).union(usable[: self._max_size])
        remove_groups(each.group for slot, each in self._held.items() if slot not in kept)
        self._held = {slot: each for slot, each in self._held.items() if slot in kept}

    def _renew_requests(self, hosts: Mapping[str, int]) -> None:
        self._withdraw_requests()
        # Ray would spread the slots over the nodes, so the job first tries to fill each node.
        self._request(_Request(host) for host, _ in self._spare()[: self._missing()])
        self._withdraw_requests()
        self._request(self._standing_requests(hosts))
        for group in await_answers(self._pending):
            self._collect(group)

    def _request(self, requests: Iterable[_Request]) -> None:
        if ray.is_initialized():  # Otherwise, making a group would start a new cluster.
            for request in requests:
                self._pending[self._make_group(request)] = request

    def _withdraw_requests(self) -> None:
        """Waits for Ray's next answer to each request, and withdraws those that it refuses."""
        for group in await_answers(self._pending):
            self._collect(group)
            if group in self._pending:
                ray.util.remove_placement_group(group)
                del self._pending[group]

    def _make_group(self, request: _Request) -> PlacementGroup:
        bundle = self._resources.bundle()
        if request.host is not None:
            bundle[f"node:{request.host}"] = 0.001
        selector = {"ray.io/node-id": f"!in({','.join(request.excluded)})"}
        return ray.util.placement_group(
            [bundle], bundle_label_selector=[selector] if request.excluded else None
        )

    def _collect(self, group: PlacementGroup) -> None:
        """Makes a slot of the group if Ray has placed it, or removes it if it is not needed."""
        table = ray.util.placement_group_table(group)
        if not table:  # The group belonged to a cluster that has been shut down.
            del self._pending[group]
            return
        if table["state"] != "CREATED":
            return
        node_id = table["bundles_to_node_id"][0]
        host = self._addresses.get(node_id)
        slot = next((each for each in self._spare() if each[0] == host), None)
        if slot is not None and self._missing():
            self._held[slot] = _Reservation(group, node_id)
        else:
            ray.util.remove_placement_group(group)
        del self._pending[group]
