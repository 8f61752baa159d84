"""Compares the outlines of two states, which say what they must have in common."""

from collections.abc import Mapping

Outline = Mapping[str, str | None]
"""A description of each part of a state, such as a tensor's shape. None matches any description."""


def find_misfit(own: Outline, other: Outline, own_place: str, other_place: str) -> str | None:
    """Returns a clause that names the first part in which the outlines differ, if there is one."""
    for part in {**other, **own}:
        here, there = own.get(part, "missing"), other.get(part, "missing")
        is_in_both = part in own and part in other
        if not is_in_both or (here != there and None not in (here, there)):
            return (
                f"{part} is {here or 'present'} {own_place}, but {there or 'present'} {other_place}"
            )
    return None
