#!/usr/bin/env python3
"""Checks that each header compiles alone, and that it provides the names that a release promised.

usage: check_alone.py HEADER_DIRECTORY NAMES_FILE [OPTION...] -- COMPILER [FLAG...]

  --missing REGEX      matches the headers whose libraries are not installed
  --only REGEX         matches the headers to be checked
  --precompile HEADER  names a header that many others include; give the highest layer first

A compiler run for each header would parse the lower layers hundreds of times. Two shortcuts avoid
that, and neither shows a header anything that it would not have included itself:

- One run checks a chain of headers, each of which includes the one before it, directly or not.
- A precompiled header serves the headers that include it, directly or not.

Every header is checked with HVCORE_SEPARATE_COMPILATION, where it sees the least. Those that
include their detail/impl/ file in a header-only build are checked in that mode as well.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from include_graph import Header, read_headers
from public_names import PublicNames

SEPARATE = "#define HVCORE_SEPARATE_COMPILATION\n"
HEADER_ONLY = ""


class Planner:
    """Decides which headers share a compiler run."""

    def __init__(self, headers: dict[str, Header]):
        @functools.cache
        def reached_from(name: str) -> frozenset[str]:
            direct = headers[name].leading_includes
            return frozenset(direct).union(*map(reached_from, direct))

        self.reached = {name: reached_from(name) for name in headers}

    def chains(self, names: list[str]) -> list[list[str]]:
        """Divides `names` into as few chains as possible, by bipartite matching."""
        previous: dict[str, str] = {}

        def find_successor(name: str, tried: set[str]) -> bool:
            for successor in names:
                if name in self.reached[successor] and successor not in tried:
                    tried.add(successor)
                    if successor not in previous or find_successor(previous[successor], tried):
                        previous[successor] = name
                        return True
            return False

        # A chain costs as much as its last header, so the largest headers get a successor first.
        chains = []
        by_size = sorted(names, key=lambda name: -len(self.reached[name]))
        for last in [name for name in by_size if not find_successor(name, set())]:
            chain = [last]
            while chain[0] in previous:
                chain.insert(0, previous[chain[0]])
            chains.append(chain)
        return chains


def compiles(command: list[str], source: str) -> bool:
    command = [*command, "-fsyntax-only", "-x", "c++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    if done.stderr:
        directives = "".join(re.findall(r"#(?:define|include) .*\n", source))
        print(f"While compiling:\n{directives}{done.stderr}", flush=True)
    return done.returncode == 0


def precompile(command: list[str], header: str, directory: str) -> list[str]:
    """Returns the command that uses the header. If that has an error, the command fails too."""
    prefix = Path(directory, header.replace("/", "-"))
    prefix.write_text(f"{SEPARATE}#include <hvcore/{header}>\n")
    subprocess.run([*command, "-xc++-header", prefix, "-o", f"{prefix}.gch"], check=False)
    return [*command, "-include", str(prefix)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("header_directory", type=Path)
    parser.add_argument("names_file", type=Path)
    parser.add_argument("--missing", default="^$")
    parser.add_argument("--only", default="")
    parser.add_argument("--precompile", action="append", default=[])
    parser.add_argument("command", nargs="+")
    return parser.parse_args()


def main() -> int:
    given = parse_arguments()
    headers = read_headers(given.header_directory)
    promised = PublicNames(given.names_file.read_text(encoding="utf-8"))
    if removed := sorted(promised.entries.keys() - headers.keys()):
        print("These released headers are gone:", *removed)
        return 1

    available = {name for name in headers if not re.search(given.missing, name)}
    names = sorted(name for name in available if re.search(given.only, name))
    if not names:
        print("No header was selected.")
        return 1

    planner = Planner(headers)
    runs = []

    def plan(command: list[str], mode: str, group: list[str]) -> None:
        for chain in planner.chains(group):
            parts = [f"#include <hvcore/{h}>\n{promised.checks_of(h, available)}" for h in chain]
            runs.append((command, mode + "".join(parts)))

    plan(given.command, HEADER_ONLY, [name for name in names if headers[name].impl_files])
    with tempfile.TemporaryDirectory() as scratch:
        left = names
        for base in given.precompile:
            group = [name for name in left if base in planner.reached[name]]
            plan(precompile(given.command, base, scratch), SEPARATE, group)
            left = [name for name in left if name not in group]
        plan(given.command, SEPARATE, left)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            failures = list(pool.map(lambda run: compiles(*run), runs)).count(False)

    print(f"{len(names)} headers in {len(runs)} compiler runs, of which {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
