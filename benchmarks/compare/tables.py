"""Writes the figures as a page of Markdown tables. usage: tables.py CSV_FILE PAGE_FILE"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import figures
from figures import Case, Figure

INTRODUCTION = """\
# Comparison

`scripts/compare` writes this page from [performance.csv](performance.csv), which also has the
times. [Performance](performance.md) gives the machine and the method, and explains the figures.

A cell is a speed-up: the peer's time divided by hvcore's. It is **bold where the peer wins**. If a
part was run several times, the cell has the median of the runs, with their range in brackets.
"""
ASYNC_SUFFIX = ", async_op"


class Table(NamedTuple):
    title: str
    part: str
    column: Callable[[Case], str]
    selects: Callable[[Case], bool] = lambda case: True
    note: str = ""
    shows_own_times: bool = False
    names_collectives: bool = False  # Each row starts with the name of its collective.


def by_contender(case: Case) -> str:
    return case.contender


def is_against(peer: str) -> Callable[[Case], bool]:
    return lambda case: case.peer == peer


def between_hosts(title: str, part: str) -> Table:
    return Table(f"{title}, over Open MPI 4", part, by_contender)


def by_mode(case: Case) -> str:
    return "`async_op`" if case.collective.endswith(ASYNC_SUFFIX) else "Blocking"


def torch_backend(where: str, part: str) -> Table:
    title = f"The backend of torch.distributed {where}, over Gloo"
    return Table(title, part, by_mode, shows_own_times=True, names_collectives=True)


TABLES = [
    Table("Allreduce, over Open MPI 4", "allreduce", by_contender, is_against("Open MPI 4")),
    Table(
        "Allreduce, over the unchecked floor",
        "allreduce",
        by_contender,
        is_against("unchecked floor"),
        "The floor is the fastest method of `benchmarks/floor.hpp` for that kind of memory. It has"
        " no\nnegotiation, checks or timeouts.",
    ),
    Table(
        "Allreduce of eight ranks on two cores, over Open MPI 4",
        "allreduce",
        by_contender,
        lambda case: case.ranks == "8",
    ),
    Table(
        "Allreduce, over other MPIs",
        "mpis",
        lambda case: case.contender.replace("hvcore", case.peer).replace(" fusion", ", fusion"),
        lambda case: case.contender != "hvcore unnamed",
    ),
    Table("Other collectives, over Open MPI 4", "collectives", lambda case: case.collective),
    Table(
        "One training step, over Open MPI 4",
        "steps",
        by_contender,
        lambda case: case.collective == "allreduce",
    ),
    Table(
        "Start of an asynchronous call, over `MPI_Iallreduce`",
        "steps",
        by_contender,
        lambda case: case.collective == "asynchronous start",
        "The time runs from one rank's call until the other rank, which already waits, has the"
        " result.",
        shows_own_times=True,
    ),
    Table("Over Horovod", "frameworks", by_contender, is_against("Horovod 0.28.1")),
    Table(
        "Over torch.distributed's Gloo",
        "frameworks",
        by_contender,
        is_against("torch.distributed Gloo"),
    ),
    between_hosts("Two hosts with one rank each", "1+1"),
    between_hosts("Two hosts with two ranks each", "2+2"),
    between_hosts("Three hosts with one rank each", "1+1+1"),
    Table("Two hosts with one rank each, over torch.distributed", "torch-hosts", by_contender),
    torch_backend("on one host", "backend"),
    torch_backend("between two hosts", "backend-hosts"),
    between_hosts("Two hosts with two ranks each on a slow link", "slow-link")._replace(
        shows_own_times=True
    ),
]


def number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def duration(microseconds: float) -> str:
    is_short = microseconds < 1000
    return f"{number(microseconds)} µs" if is_short else f"{number(microseconds / 1000)} ms"


def cell(table: Table, figure: Figure) -> str:
    text = number(figure.speed_up)
    if figure.speed_up < 1:
        text = f"**{text}**"
    if figure.runs > 1:
        text += f" ({number(figure.lowest)}-{number(figure.highest)})"
    return f"{text} in {duration(figure.microseconds)}" if table.shows_own_times else text


def row_label(table: Table, case: Case) -> str:
    label = figures.size_label(int(case.work)) if case.work.isdigit() else case.work
    if table.names_collectives:
        return f"{case.collective.removesuffix(ASYNC_SUFFIX)}, {label}"
    return f"{label}, against one MPI call for all" if case.peer.endswith("one call") else label


def lines_of(table: Table, chosen: list[Figure]) -> Iterator[str]:
    rows: dict[str, dict[str, Figure]] = {}
    for figure in chosen:
        rows.setdefault(row_label(table, figure.case), {})[table.column(figure.case)] = figure
    columns = list(dict.fromkeys(table.column(figure.case) for figure in chosen))
    shows_times = table.column is by_contender  # Otherwise each column has its own peer's time.
    heads = ["Work", *(["Time of the peer"] if shows_times else []), *columns]
    yield f"## {table.title}\n"
    if table.note:
        yield f"{table.note}\n"
    yield f"| {' | '.join(heads)} |"
    yield "|---" * len(heads) + "|"
    for label, row in rows.items():
        peer_times = dict.fromkeys(duration(each.peer_microseconds) for each in row.values())
        cells = [cell(table, row[column]) if column in row else "" for column in columns]
        times = ["; ".join(peer_times)] if shows_times else []
        yield f"| {' | '.join([label, *times, *cells])} |"
    yield ""


def main(source: str, page: str) -> None:
    measured = figures.read(Path(source))
    lines = [INTRODUCTION]
    for table in TABLES:
        chosen = [each for each in measured if each.part == table.part and table.selects(each.case)]
        if chosen:
            lines += lines_of(table, chosen)
    Path(page).write_text("\n".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
