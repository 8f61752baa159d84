"""Draws the speed-ups over each MPI. usage: chart.py CSV_FILE IMAGE_FILE"""

import csv
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PEERS = ["Open MPI 4", "Open MPI 5", "MPICH 5"]
LINES = {
    "hvcore fusion_buffer": ("in a fusion_buffer", "#0072b2"),
    "hvcore": ("private memory", "#d55e00"),
}
TICKS = {8: "8 B", 1 << 10: "1 KiB", 1 << 16: "64 KiB", 1 << 22: "4 MiB", 1 << 28: "256 MiB"}


def main(source: str, image: str) -> None:
    with Path(source).open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["work"].isdigit()]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hvcore"})
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    figure.suptitle("Allreduce of float on two ranks, negotiation included")
    panels = figure.subplots(1, len(PEERS), sharey=True)
    for panel, peer in zip(panels, PEERS, strict=True):
        for contender, (label, color) in LINES.items():
            chosen = [row for row in rows if (row["peer"], row["contender"]) == (peer, contender)]
            sizes, middle, lowest, highest = (
                [float(row[column]) for row in chosen]
                for column in ("work", "speed_up", "lowest", "highest")
            )
            panel.plot(sizes, middle, marker=".", color=color, label=label)
            panel.fill_between(sizes, lowest, highest, color=color, alpha=0.2, linewidth=0)
        panel.axhline(1, color="grey", linestyle="--", linewidth=1)
        panel.set(title=f"over {peer}", xscale="log")
        panel.set_xticks(list(TICKS), list(TICKS.values()))
        panel.minorticks_off()
        panel.grid(alpha=0.2)
    panels[0].set(ylabel="speed-up", ylim=(0, None))
    panels[0].legend(frameon=False, loc="upper left")
    figure.savefig(image, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
