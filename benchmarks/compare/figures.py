"""The records of docs/performance.csv. Each sets one time of hvcore's beside one of a peer's."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Case(NamedTuple):
    ranks: str  # The number of ranks on each host, such as "2" or "2+2".
    collective: str
    work: str  # This is a size in bytes, or a name such as a model's.
    peer: str
    contender: str


class Sample(NamedTuple):
    """The outcome of one run."""

    case: Case
    microseconds: float
    peer_microseconds: float


class Figure(NamedTuple):
    """The medians over the runs of a case, and the range of its speed-ups."""

    part: str
    case: Case
    runs: int
    microseconds: float
    peer_microseconds: float
    speed_up: float
    lowest: float
    highest: float


def summarise(part: str, samples: Iterable[Sample]) -> list[Figure]:
    by_case: dict[Case, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_case[sample.case].append(sample)
    figures = []
    for case, runs in by_case.items():
        ratios = [each.peer_microseconds / each.microseconds for each in runs]
        own = median(each.microseconds for each in runs)
        peer = median(each.peer_microseconds for each in runs)
        speed_ups = median(ratios), min(ratios), max(ratios)
        figures.append(Figure(part, case, len(runs), own, peer, *speed_ups))
    return figures


def read(path: Path) -> list[Figure]:
    with path.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [Figure(row[0], Case(*row[1:6]), int(row[6]), *map(float, row[7:])) for row in rows]


def write(path: Path, figures: Iterable[Figure]) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["part", *Case._fields, *Figure._fields[2:]])
        for part, case, runs, *numbers in figures:
            table.writerow([part, *case, runs, *(f"{number:.3f}" for number in numbers)])


def size_label(size: int) -> str:
    for unit, scale in [("MiB", 1 << 20), ("KiB", 1 << 10)]:
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size} B"
