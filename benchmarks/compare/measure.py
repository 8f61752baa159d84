"""Runs hvcore beside its peers, and writes the figures as CSV. scripts/compare prepares for it.

usage: measure.py BUILD_DIRECTORY CSV_FILE
"""

import csv
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

RUNS = 3


class Figure(NamedTuple):
    peer: str
    ranks: int
    work: str  # A size in bytes, or a model.
    contender: str
    microseconds: float
    peer_microseconds: float


def rows_of(*command: str | Path) -> list[list[str]]:
    """The columns that a benchmark prints, which two spaces or more divide."""
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600)
    lines = [line.strip() for line in printed.stdout.splitlines() if not line.startswith("#")]
    return [re.split(r"\s{2,}", line) for line in lines]


def beside_mpi(peer: str, ranks: int, rows: list[tuple[str, str, float]]) -> Iterator[Figure]:
    by_mpi = {work: time for work, contender, time in rows if contender.startswith("MPI")}
    for work, contender, time in rows:
        if contender.startswith("hvcore"):
            yield Figure(peer, ranks, work, contender, time, by_mpi[work])


def sweep(peer: str, ranks: int, launch: list[str | Path], *ranges: str) -> Iterator[Figure]:
    for sizes in ranges:
        rows = rows_of(*launch, *sizes.split())
        yield from beside_mpi(peer, ranks, [(row[0], row[2], float(row[3])) for row in rows])


def from_python(build: Path, launch: list[str | Path], *libraries: str) -> dict[str, float]:
    """Times by "work library"."""
    with tempfile.TemporaryDirectory() as directory:
        shapes = Path(directory, "shapes")
        shapes.write_bytes(subprocess.check_output(build / "benchmark/benchmarks/shapes"))
        script = Path(__file__).with_name("frameworks.py")
        rows = rows_of(*launch, script, shapes, Path(directory, "store"), *libraries)
    return {what: float(time) for what, time in rows}


def beside_frameworks(build: Path, own: list[Figure]) -> Iterator[Figure]:
    """Horovod needs a Python of its own. Ranks are not bound, since both peers have threads."""
    old = build / "peers/horovod/bin"
    times = from_python(build, [old / "mpirun", "-n", "2", old / "python"], "horovod")
    unbound = ["mpirun", "--bind-to", "none", "-n", "2"]
    times |= from_python(build, [*unbound, build / "venv/bin/python"], "gloo", "hvcore", "numpy")
    for library, peer in [("horovod", "Horovod 0.28.1"), ("gloo", "torch.distributed Gloo")]:
        for work in ("8", "ResNet-50"):
            theirs = times[f"{work} {library}"]
            yield Figure(peer, 2, work, "hvcore.torch", times[f"{work} hvcore"], theirs)
            yield Figure(peer, 2, work, "hvcore from NumPy", times[f"{work} numpy"], theirs)
            for each in own:
                if each.work == work and each.contender in ("hvcore", "hvcore fusion_buffer"):
                    yield each._replace(peer=peer, peer_microseconds=theirs)


def one_run(build: Path) -> Iterator[Figure]:
    sizes = ("-b 8 -e 8", "-b 1K -e 256M -f 4")
    programs = build / "benchmark/benchmarks"
    own = list(sweep("Open MPI 4", 2, ["mpirun", "-n", "2", programs / "sweep"], *sizes))
    steps = [
        (r[0], r[1], float(r[2]) * 1e3) for r in rows_of("mpirun", "-n", "2", programs / "step")
    ]
    own += beside_mpi("Open MPI 4", 2, steps)
    yield from own
    yield from beside_frameworks(build, own)
    for peer, folder in [("Open MPI 5", "openmpi"), ("MPICH 5", "mpich")]:
        prefix = build / "peers" / folder
        launch: list[str | Path] = [prefix / "bin/mpirun", "--bind-to", "core", "-n", "2"]
        yield from sweep(peer, 2, [*launch, prefix / "sweep"], *sizes)
    yielding = "mpirun -n 8 --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
    crowded: list[str | Path] = ["taskset", "-c", "0,1", *yielding.split(), programs / "sweep"]
    yield from sweep("Open MPI 4, yielding", 8, crowded, "-b 8 -e 8", "-b 4M -e 4M")


def main(build: str, output: str) -> None:
    runs: dict[tuple[str, int, str, str], list[Figure]] = defaultdict(list)
    for run in range(RUNS):
        print(f"Run {run + 1} of {RUNS}", flush=True)
        for figure in one_run(Path(build).resolve()):
            runs[figure[:4]].append(figure)
    with Path(output).open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow([*Figure._fields, "speed_up", "lowest", "highest"])
        for key, figures in runs.items():
            ratios = [each.peer_microseconds / each.microseconds for each in figures]
            own = median(each.microseconds for each in figures)
            peer = median(each.peer_microseconds for each in figures)
            numbers = own, peer, median(ratios), min(ratios), max(ratios)
            table.writerow([*key, *(f"{number:.2f}" for number in numbers)])


if __name__ == "__main__":
    main(*sys.argv[1:])
