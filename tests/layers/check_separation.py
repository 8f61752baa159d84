#!/usr/bin/env python3
"""Checks that with HVCORE_SEPARATE_COMPILATION, the public headers reach no costly internals.

usage: check_separation.py RULES_FILE HEADER_DIRECTORY
"""

import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from include_graph import Header, read_entries, read_headers


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def find_problems(rules: dict[str, list[str]], headers: dict[str, Header]) -> Iterator[str]:
    # A pattern that a rename has left behind would let the check pass without looking.
    for patterns in rules.values():
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in headers):
                yield f"{pattern} matches no header"

    # A breadth-first search finds a shortest path to each header that a public one reaches.
    public = [name for name in headers if not name.startswith("detail/")]
    paths = [[name] for name in public if not matches(name, rules["exempt"])]
    seen = {path[0] for path in paths}
    for path in paths:
        name = path[-1]
        if matches(name, rules["costly"]) and not matches(name, rules["allowed"]):
            yield "a costly header is reached: " + " -> ".join(path)
        elif not matches(name, rules["exempt"]):
            for included in sorted((headers[name].separate_includes & headers.keys()) - seen):
                seen.add(included)
                paths.append([*path, included])


def main(rules_file: str, header_directory: str) -> int:
    rules = read_entries(Path(rules_file).read_text(encoding="utf-8"))
    problems = list(find_problems(rules, read_headers(Path(header_directory))))
    for problem in problems:
        print(problem)
    print(f"{len(problems)} problem(s)")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
