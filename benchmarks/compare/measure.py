"""Runs hvcore beside its peers, and updates docs/performance.csv. scripts/compare prepares for it.

It runs in the root of the repository. `scripts/compare --help` describes the parts.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import figures
from figures import Case, Sample

RESULTS = Path("docs/performance.csv")
BUILD = Path("build").resolve()
PROGRAMS = BUILD / "benchmark/benchmarks"
PEERS = BUILD / "peers"
PYTHON = BUILD / "venv/bin/python"

Command = list[str | Path]

# Setting OMPI_MCA_btl as well would undo Debian's faster defaults.
ONE_HOST: Command = ["env", "UCX_TLS=self,sm"]
MPIRUN: Command = [*ONE_HOST, "mpirun", "-n", "2"]
UNBOUND: Command = [*MPIRUN, "--bind-to", "none"]

OPEN_MPI = "Open MPI 4"
TORCH_GLOO = "torch.distributed Gloo"
SIZES = ("-b 8 -e 64 -f 8", "-b 1K -e 256M -f 4")
SIZES_BETWEEN_HOSTS = [8, *(kibibytes << 10 for kibibytes in (1, 4, 32))]
LARGE_SIZES = [1 << power for power in range(18, 29, 2)]

# A time in microseconds, with the work and the contender that it belongs to.
Timing = tuple[str, str, float]


def rows_of(*command: str | Path) -> list[list[str]]:
    """Runs a benchmark and returns its table. Two or more spaces separate the columns."""
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600)
    lines = [line.strip() for line in printed.stdout.splitlines() if not line.startswith("#")]
    return [re.split(r"\s{2,}", line) for line in lines]


def beside(
    rival: str, peer: str, ranks: str, collective: str, timings: list[Timing]
) -> Iterator[Sample]:
    """Pairs each of hvcore's times with the best of the contenders that start with `rival`."""
    for work, contender, own in timings:
        if contender.startswith("hvcore"):
            best = min(t for w, name, t in timings if w == work and name.startswith(rival))
            yield Sample(Case(ranks, collective, work, peer, contender), own, best)


def sweep(command: Command, ranges: Iterable[str] = SIZES) -> list[Timing]:
    rows = [row for sizes in ranges for row in rows_of(*command, *sizes.split())]
    return [(row[0], row[2], float(row[3])) for row in rows]


def step(*options: str) -> list[Timing]:
    rows = rows_of(*MPIRUN, PROGRAMS / "step", *options)
    return [(row[0], row[1], float(row[2]) * 1e3) for row in rows]


def from_python(python: Command, libraries: str, *options: str) -> list[Timing]:
    with tempfile.TemporaryDirectory() as directory:
        shapes = Path(directory, "shapes")
        shapes.write_bytes(subprocess.check_output(PROGRAMS / "shapes"))
        script = Path(__file__).with_name("frameworks.py")
        files = shapes, Path(directory, "store")
        rows = rows_of(*python, script, *files, *libraries.split(), *options)
    return [(work, library, float(microseconds)) for work, library, microseconds in rows]


def on_hosts(ranks: str, *options: str) -> Command:
    layout = "".join(str(host) * int(count) for host, count in enumerate(ranks.split("+")))
    # Yielding slows Open MPI down, unless the ranks outnumber the cores.
    yields = f"OMPI_MCA_mpi_yield_when_idle={int(len(layout) > len(os.sched_getaffinity(0)))}"
    return ["env", yields, "scripts/on-hosts", "--ranks", layout, *options]


def allreduce() -> Iterator[Sample]:
    timings = sweep([*MPIRUN, PROGRAMS / "sweep", "-u"])
    yield from beside("MPI", OPEN_MPI, "2", "allreduce", timings)

    # A tensor in private memory has to be copied, so the zero-copy method is no floor for it.
    private = [each for each in timings if each[1] == "hvcore" or "copying" in each[1]]
    fused = [each for each in timings if each[1].startswith(("hvcore fusion_buffer", "floor"))]
    for chosen in (private, fused):
        yield from beside("floor", "unchecked floor", "2", "allreduce", chosen)

    yielding = "taskset -c 0,1 mpirun -n 8 --oversubscribe --bind-to none"
    crowded: Command = [*ONE_HOST, *yielding.split(), "--mca", "mpi_yield_when_idle", "1"]
    timings = sweep([*crowded, PROGRAMS / "sweep"], ["-b 8 -e 8", "-b 4M -e 4M"])
    yield from beside("MPI", f"{OPEN_MPI}, yielding", "8", "allreduce", timings)


def collectives() -> Iterator[Sample]:
    for name in ("allgather", "alltoall", "reduce", "reducescatter", "broadcast"):
        timings = sweep([*MPIRUN, PROGRAMS / "sweep", "-c", name])
        yield from beside("MPI", OPEN_MPI, "2", name, timings)
    timings = sweep([*MPIRUN, PROGRAMS / "sweep"], ["-c barrier"])
    yield from beside("MPI", OPEN_MPI, "2", "barrier", [("no data", *t[1:]) for t in timings])


def steps() -> Iterator[Sample]:
    yield from beside("MPI", OPEN_MPI, "2", "allreduce", step())
    delays = [(r[0], r[1], float(r[2])) for r in rows_of(*UNBOUND, PROGRAMS / "async_start")]
    yield from beside("MPI", OPEN_MPI, "2", "asynchronous start", delays)


def mpis() -> Iterator[Sample]:
    openmpi, mpich, intel = (PEERS / folder for folder in ("openmpi", "mpich", "intel"))
    launchers: list[tuple[str, Path, Command]] = [
        (
            "Open MPI 5",
            openmpi,
            [openmpi / "bin/mpirun", "--bind-to", "core", "--mca", "btl", "^tcp"],
        ),
        ("MPICH 5", mpich, [mpich / "bin/mpirun", "--bind-to", "core"]),
        # Intel MPI binds its ranks by default.
        ("Intel MPI", intel, [f"I_MPI_ROOT={intel}", "I_MPI_FABRICS=shm", intel / "bin/mpiexec"]),
    ]
    for peer, prefix, launcher in launchers:
        timings = sweep([*ONE_HOST, *launcher, "-n", "2", prefix / "sweep"])
        yield from beside("MPI", peer, "2", "allreduce", timings)


def frameworks() -> Iterator[Sample]:
    """Horovod needs a Python of its own. Ranks are not bound, since both peers have threads."""
    works = ("8", "ResNet-50")
    native = sweep([*MPIRUN, PROGRAMS / "sweep"], ["-b 8 -e 8"]) + step("--quick")
    timings = [t for t in native if t[0] in works and t[1] in ("hvcore", "hvcore fusion_buffer")]
    old = PEERS / "horovod/bin"
    horovod: Command = [*ONE_HOST, old / "mpirun", "-n", "2", old / "python"]
    timings += from_python(horovod, "horovod.torch", "--works", *works)
    timings += from_python([*UNBOUND, PYTHON], "gloo hvcore.torch hvcore.numpy", "--works", *works)
    yield from beside("horovod", "Horovod 0.28.1", "2", "allreduce", timings)
    yield from beside("gloo", TORCH_GLOO, "2", "allreduce", timings)


def step_between_hosts(ranks: str, work: str, turns: int, *options: str) -> Iterator[Sample]:
    launcher = on_hosts(ranks, *options, "--mpirun")
    rows = rows_of(*launcher, PROGRAMS / "hosts", "eth0", "1", str(turns))
    timings = [(work, row[0], float(row[1]) * 1e3) for row in rows]
    yield from beside("MPI, a call", OPEN_MPI, ranks, "allreduce", timings)
    yield from beside("MPI, one call", f"{OPEN_MPI}, one call", ranks, "allreduce", timings)


def between_hosts(ranks: str) -> Iterator[Sample]:
    sizes = [str(size) for size in SIZES_BETWEEN_HOSTS + LARGE_SIZES]
    rows = rows_of(*on_hosts(ranks, "--mpirun"), PROGRAMS / "hosts_sweep", "eth0", *sizes)
    timings = [(row[0], row[1], float(row[2])) for row in rows]
    yield from beside("MPI", OPEN_MPI, ranks, "allreduce", timings)
    yield from step_between_hosts(ranks, "ResNet-50", 5)


def torch_between_hosts() -> Iterator[Sample]:
    python: Command = ["env", "HVCORE_BACKEND=shm+gloo", *on_hosts("1+1"), PYTHON]
    works = ["8", *map(str, LARGE_SIZES), "ResNet-50"]
    timings = from_python(python, "gloo hvcore.torch", "--interface", "eth0", "--works", *works)
    for sample in beside("gloo", TORCH_GLOO, "1+1", "allreduce", timings):
        yield sample._replace(case=sample.case._replace(contender="hvcore.torch on shm+gloo"))


def torch_backend(ranks: str, launcher: Command, *options: str) -> Iterator[Sample]:
    script = Path(__file__).with_name("torch_backend.py")
    with tempfile.TemporaryDirectory() as directory:
        rows = rows_of(*launcher, PYTHON, script, Path(directory, "store"), *options)
    for name, work, own, peer, _ in rows:
        yield Sample(Case(ranks, name, work, TORCH_GLOO, "hvcore"), float(own), float(peer))


PARTS: dict[str, Callable[[], Iterator[Sample]]] = {
    "allreduce": allreduce,
    "collectives": collectives,
    "steps": steps,
    "mpis": mpis,
    "frameworks": frameworks,
    **{ranks: partial(between_hosts, ranks) for ranks in ("1+1", "2+2", "1+1+1")},
    "torch-hosts": torch_between_hosts,
    "backend": partial(torch_backend, "2", UNBOUND),
    "backend-hosts": partial(
        torch_backend, "1+1", on_hosts("1+1"), "--interface=eth0", "--turns=3"
    ),
    "slow-link": partial(step_between_hosts, "2+2", "ResNet-50 at 1 Gbit/s", 2, "--rate", "1gbit"),
}


def measure(part: str, runs: int) -> None:
    """Replaces the figures of one part, so that a later part's failure loses nothing."""
    start = time.monotonic()
    measured = figures.summarise(part, [sample for _ in range(runs) for sample in PARTS[part]()])
    kept = [each for each in figures.read(RESULTS) if each.part != part] if RESULTS.exists() else []
    figures.write(RESULTS, sorted(kept + measured, key=lambda each: list(PARTS).index(each.part)))
    print(f"Measured {part} in {time.monotonic() - start:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--list", action="store_true", help="only print the names of the parts")
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    if arguments.runs < 1 or not set(arguments.parts) <= set(PARTS):
        parser.error(f"there must be at least one run, and the parts are {', '.join(PARTS)}")
    if arguments.list:
        print(*arguments.parts)
        return
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    for part in arguments.parts:
        measure(part, arguments.runs)


if __name__ == "__main__":
    main()
