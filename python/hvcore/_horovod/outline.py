"""Compares the outlines of two states, which say what they must have in common."""

from collections.abc import Mapping
from typing import Any

Outline = Mapping[str, str | None]
"""A description of each part of a state, such as a tensor's shape. None matches any description."""


def outline_arrays(values: Mapping[str, Any]) -> dict[str, str]:
    """Returns the type and shape of each array or tensor, also within dicts, lists and tuples."""
    outline: dict[str, str] = {}

    def add(path: str, value: Any, parents: tuple[int, ...]) -> None:
        if hasattr(type(value), "__array__"):
            if hasattr(value, "dtype") and hasattr(value, "shape"):
                outline[path] = f"{value.dtype} {value.shape}"
        elif isinstance(value, dict | list | tuple) and id(value) not in parents:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(key, str | int):  # The text of another key may hold an address.
                    add(f"{path}[{key!r}]", item, (*parents, id(value)))

    for name, value in values.items():
        add(name, value, ())
    return outline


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
