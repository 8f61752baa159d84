"""Runs the same benchmarks from several builds, which alternate, and compares them with the first.

scripts/compare-revision makes the builds and calls this program. A pass runs a benchmark once from
each build. A ratio divides two times of the same pass, so the machine's drift mostly cancels. The
rows of MPI run the same code in every build, so their ratios show how much noise is left.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from measure import rows_of

FEWEST_PASSES = 2
TOLERANCE = 1.05

# The microseconds of each case, by the case's name.
Times = dict[str, float]


def of_sweep(rows: list[list[str]]) -> Times:
    return {f"{int(row[0]):,} B, {row[2]}": float(row[3]) for row in rows}


def of_step(rows: list[list[str]]) -> Times:
    return {f"{row[0]}, {row[1]}": float(row[2]) * 1e3 for row in rows}


def of_hosts(rows: list[list[str]]) -> Times:
    return {f"ResNet-50, {row[0]}": float(row[1]) * 1e3 for row in rows}


class Part(NamedTuple):
    launcher: str
    command: str
    parse: Callable[[list[list[str]]], Times]
    share: int  # The parts divide the measuring time in proportion to this.


ONE_HOST = "mpirun -n 2"
TWO_HOSTS = "scripts/on-hosts --mpirun --ranks"
PARTS = {
    "latency": Part(ONE_HOST, "sweep -b 8 -e 512 -f 64", of_sweep, 5),
    "medium": Part(ONE_HOST, "sweep -b 4K -e 1M -f 16", of_sweep, 3),
    "large": Part(ONE_HOST, "sweep -b 16M -e 16M", of_sweep, 2),
    "mpi": Part(ONE_HOST, "sweep -m -b 8 -e 4K -f 512", of_sweep, 2),
    "step": Part(ONE_HOST, "step --quick", of_step, 4),
    "network": Part(f"{TWO_HOSTS} 01", "sweep -m -b 8 -e 4K -f 512", of_sweep, 2),
    "hosts": Part(f"{TWO_HOSTS} 0011", "hosts eth0 1 1", of_hosts, 4),
}


def measure(part: Part, builds: list[Path], seconds: float) -> dict[str, list[list[float]]]:
    """Returns, for each case, a list for each build with the time of each pass."""
    times: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in builds])
    program, *arguments = part.command.split()
    start = time.monotonic()
    passes = 0
    # Another pass starts only if it is likely to end in time.
    while passes < FEWEST_PASSES or (time.monotonic() - start) * (passes + 1) / passes < seconds:
        for offset in range(len(builds)):
            index = (passes + offset) % len(builds)  # Each build goes first equally often.
            path = builds[index] / "benchmarks" / program
            rows = rows_of(*part.launcher.split(), path, *arguments)
            for case, microseconds in part.parse(rows).items():
                times[case][index].append(microseconds)
        passes += 1
    return times


def compared(own: list[float], reference: list[float]) -> str:
    ratios = [mine / theirs for mine, theirs in zip(own, reference, strict=True)]
    lower, middle, upper = quantiles(ratios, method="inclusive")
    mark = "!" if middle > TOLERANCE else " "
    return f"{median(own):12.3f} {middle:6.3f}{mark}({lower:.2f}-{upper:.2f})"


def report(names: list[str], times: dict[str, list[list[float]]]) -> None:
    passes = len(next(iter(times.values()))[0])
    others = "".join(f"{name:>12} {'ratio':>6} {'(quartiles)':11}" for name in names[1:])
    print(f"# {f'{passes} passes':36}{names[0]:>12}{others}")
    for case, (reference, *rest) in times.items():
        if not all([reference, *rest]):
            continue  # One of the revisions lacks this contender.
        columns = "".join(compared(own, reference) for own in rest)
        print(f"  {case:36}{median(reference):12.3f}{columns}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--variant", nargs=2, action="append", required=True)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    given = parser.parse_args()
    chosen = given.parts or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; the parts are {', '.join(PARTS)}")

    names = [name for name, _ in given.variant]
    builds = [Path(build).resolve() for _, build in given.variant]
    shares = sum(PARTS[name].share for name in chosen)
    print(f"# Median microseconds, and the median ratio to {names[0]}. Over {TOLERANCE} has a '!'.")
    for name in chosen:
        part = PARTS[name]
        print(f"\n# {name}: {part.launcher} {part.command}", flush=True)
        report(names, measure(part, builds, given.seconds * part.share / shares))


if __name__ == "__main__":
    main()
