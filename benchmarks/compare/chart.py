"""Draws the speed-ups over MPI, on one host and between hosts. usage: chart.py CSV_FILE IMAGE"""

import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import figures
from figures import Case

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]
SIZES = [8, 1 << 10, 1 << 18, 1 << 28]
SPEED_UPS = [0.25, 0.5, 1, 2, 4, 8, 16]

# The cases of each line of a panel, by its label. Their work is left empty.
Lines = dict[str, Case]


def on_one_host(peer: str) -> Lines:
    contenders = {"in a fusion_buffer": "hvcore fusion_buffer", "private memory": "hvcore"}
    return {label: Case("2", "allreduce", "", peer, name) for label, name in contenders.items()}


def between_hosts(ranks: str) -> Lines:
    backends = ["shm+ucx", "shm+mpi", "shm+gloo"]
    return {name: Case(ranks, "allreduce", "", "Open MPI 4", f"hvcore {name}") for name in backends}


def other_collectives() -> Lines:
    names = ["reducescatter", "reduce", "broadcast", "allgather", "alltoall"]
    return {name: Case("2", name, "", "Open MPI 4", "hvcore") for name in names}


PANELS = {
    **{
        f"One host, allreduce\nover {peer}": on_one_host(peer)
        for peer in ("Open MPI 4", "Open MPI 5", "MPICH 5", "Intel MPI")
    },
    "One host, other collectives\nover Open MPI 4": other_collectives(),
    "Two hosts, allreduce\nover Open MPI 4": between_hosts("1+1"),
    "Two hosts of two ranks, allreduce\nover Open MPI 4": between_hosts("2+2"),
    "Three hosts, allreduce\nover Open MPI 4": between_hosts("1+1+1"),
}


def draw(panel: Axes, lines: Lines, measured: list[figures.Figure]) -> None:
    for color, (label, case) in zip(COLORS, lines.items(), strict=False):
        chosen = [each for each in measured if each.case._replace(work="") == case]
        sizes = [int(each.case.work) for each in chosen]
        panel.plot(sizes, [each.speed_up for each in chosen], marker=".", color=color, label=label)
        lowest, highest = [each.lowest for each in chosen], [each.highest for each in chosen]
        panel.fill_between(sizes, lowest, highest, color=color, alpha=0.2, linewidth=0)
    panel.axhline(1, color="grey", linestyle="--", linewidth=1)
    panel.set(xscale="log", yscale="log")
    panel.set_xticks(SIZES, [figures.size_label(size) for size in SIZES])
    panel.set_yticks(SPEED_UPS, [f"{each:g}" for each in SPEED_UPS])
    panel.minorticks_off()
    panel.grid(alpha=0.2)
    panel.legend(frameon=False, fontsize="small")


def main(source: str, image: str) -> None:
    measured = [each for each in figures.read(Path(source)) if each.case.work.isdigit()]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hvcore", "font.size": 9})
    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle("Speed-up of hvcore on float, negotiation included. Above 1, hvcore is faster.")
    grid = figure.subplots(2, len(PANELS) // 2, sharey=True)
    for panel, (title, lines) in zip(grid.flat, PANELS.items(), strict=True):
        panel.set_title(title, fontsize="medium")
        draw(panel, lines, measured)
    figure.savefig(image, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
