#!/usr/bin/env python3
"""Checks that includes point one way, in the order that a list of layers gives.

usage: check_layers.py LAYERS_FILE HEADER_DIRECTORY
"""

import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

from include_graph import Header, read_entries, read_headers


class Layers:
    """The contents of a file such as layers.txt. A layer's number is its position there."""

    def __init__(self, text: str):
        entries = read_entries(text)
        self.names = list(entries)
        self.members = [
            (member, number) for number, layer in enumerate(entries) for member in entries[layer]
        ]

    def number_of(self, header: str) -> int | None:
        """A folder stands for its headers only under detail/, and the longest match counts."""
        matches = [
            (len(member), number)
            for member, number in self.members
            if member == header or (is_internal_folder(member) and header.startswith(member))
        ]
        return max(matches)[1] if matches else None


def is_internal_folder(member: str) -> bool:
    return member.startswith("detail/") and member.endswith("/")


def find_cycles(headers: dict[str, Header]) -> Iterator[list[str]]:
    graph = {name: header.includes - header.impl_files for name, header in headers.items()}
    while True:
        try:
            graphlib.TopologicalSorter({name: sorted(graph[name]) for name in graph}).prepare()
            return
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            yield cycle
            graph[cycle[0]].remove(cycle[1])


def reached_from(names: set[str], edges: dict[str, set[str]]) -> set[str]:
    reached, pending = set(names), list(names)
    while pending:
        new = edges.get(pending.pop(), set()) - reached
        reached |= new
        pending += new
    return reached


def find_early_includes(headers: dict[str, Header]) -> Iterator[tuple[str, str]]:
    """Finds the headers that both need a declaring header and are needed by its detail/impl/ file.

    A header-only build breaks if it enters such a header first, since the detail/impl/ file then
    comes before the header's contents. So only detail/impl/ files may lead to them.
    """
    edges = {name: header.includes - header.impl_files for name, header in headers.items()}
    visible = reached_from({name for name in headers if is_entry_point(name)}, edges)
    for declaring, header in headers.items():
        for name in sorted(reached_from(header.impl_files, edges) & visible - {declaring}):
            if declaring in reached_from({name}, edges):
                yield name, declaring


def is_entry_point(name: str) -> bool:
    return not name.startswith("detail/") and name != "implementation.hpp"


def find_problems(layers: Layers, headers: dict[str, Header]) -> Iterator[str]:
    placed = {name: number for name in headers if (number := layers.number_of(name)) is not None}

    for member, _ in layers.members:
        is_folder = is_internal_folder(member)
        if not (any(h.startswith(member) for h in headers) if is_folder else member in headers):
            yield f"{member} is listed, but is neither a header nor a folder under detail/"

    for name, header in headers.items():
        if name not in placed:
            if name.startswith("detail/"):
                yield f"{name} is in no layer"
            else:
                yield f"{name} is outside detail/, but is not listed as a public header"
            continue
        for included in sorted(header.includes):
            if included not in headers:
                yield f"{name} includes {included}, which does not exist"
            elif included not in header.impl_files and placed.get(included, 0) > placed[name]:
                own, later = layers.names[placed[name]], layers.names[placed[included]]
                yield f"{name} ({own}) includes {included}, from a later layer ({later})"

    for cycle in find_cycles(headers):
        yield "these headers include each other: " + " -> ".join(cycle)
    for name, declaring in find_early_includes(headers):
        yield f"{name} includes {declaring}, whose impl file needs it, and users can reach it first"


def main(layers_file: str, header_directory: str) -> int:
    layers = Layers(Path(layers_file).read_text(encoding="utf-8"))
    headers = read_headers(Path(header_directory))
    problems = list(find_problems(layers, headers))
    for problem in problems:
        print(problem)
    print(f"{len(headers)} headers in {len(layers.names)} layers; {len(problems)} problem(s)")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
