"""Finds the slots that an elastic job may use."""

import warnings
from collections import Counter

import ray

from ._settings import HostDiscovery, Resources


def find_slots(resources: Resources, discovery: HostDiscovery | None) -> dict[str, int]:
    """Returns the slots of live nodes by address. `discovery` can only leave some of them out."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    slots: Counter[str] = Counter()
    for node in nodes:
        slots[node["NodeManagerAddress"]] += resources.slots_in(node["Resources"])
    if discovery is None:
        return dict(+slots)
    keys = ["NodeManagerHostname", "NodeManagerAddress"]
    addresses = {node[key]: node["NodeManagerAddress"] for key in keys for node in nodes}
    listed: Counter[str] = Counter()
    for host, count in discovery.find_available_hosts_and_slots().items():
        if host in addresses:
            listed[addresses[host]] = int(count)
        else:
            warnings.warn(f"{host!r} is not a live node of Ray, and is left out", stacklevel=1)
    return dict(listed & slots)
