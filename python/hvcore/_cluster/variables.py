"""Makes the variables of ranks that a cluster has placed, from what each says about its host."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from .._errors import UsageError
from ..run import _environment, _growth
from ..run._decision import Worker
from ..run._layout import Place, lay_out
from ..run._limits import Limits


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a worker runs. It also proposes the variables for a job whose rank 0 runs there."""

    host: str  # This is equal for the workers of one host, and for no others.
    address: str
    gpus: list[str]
    job_variables: dict[str, str]
    network_variables: dict[str, str]


def locate(host: str, address: str, gpus: Iterable[object]) -> Location:
    """Describes this process. Only here can it be known which ports are free."""
    proposals = _environment.job_variables(address), _environment.network_variables(address)
    return Location(host, address, list(map(str, gpus)), *proposals)


def user_variables(
    given: Mapping[str, object] | None, nics: Iterable[str] | None
) -> dict[str, str]:
    """Returns the user's variables as text, with the one that chooses the network interface."""
    names = sorted([nics] if isinstance(nics, str) else set(nics or ()))
    if len(names) > 1:
        raise UsageError(
            f"nics is {names}; name one interface, or none to let each rank use the one that "
            "leads to rank 0"
        )
    variables = {name: str(value) for name, value in (given or {}).items()}
    return variables | ({"HVCORE_INTERFACE": names[0]} if names else {})


def shared_variables(
    first: Sequence[Location], user: Mapping[str, str], limits: Limits | None = None
) -> dict[str, str]:
    """Returns the variables of all ranks of a job, which is elastic if it has `limits`.

    `first` are the locations of the first ranks, in order.
    """
    variables = dict(first[0].job_variables)
    spans_hosts = limits is not None or any(each.host != first[0].host for each in first)
    if spans_hosts and "HVCORE_RENDEZVOUS_DIR" not in user:
        variables |= first[0].network_variables
    return variables | dict(user) | (_growth.growth_variables(limits) if limits else {})


def places_of(locations: Sequence[Location]) -> list[Place]:
    """Returns the places of a job whose rank `r` is at `locations[r]`."""
    places = lay_out([each.host for each in locations])
    return [
        dataclasses.replace(place, host_name=location.address)
        for place, location in zip(places, locations, strict=True)
    ]


def forecast(newcomer: Worker, locations: Sequence[Location]) -> Place:
    """Returns the place that a newcomer can expect. It is at the last of the known `locations`."""
    place = places_of(locations)[-1]
    return dataclasses.replace(place, rank=newcomer.place.rank, size=newcomer.place.size)


def by_host(locations: Sequence[Location]) -> list[int]:
    """Returns the indexes of `locations` in an order that keeps each host's together."""
    places = lay_out([each.host for each in locations])
    return sorted(range(len(places)), key=lambda index: places[index].host_index)
