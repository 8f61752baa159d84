"""Parses hvrun's command line, which follows that of horovodrun."""

import argparse
import re
from pathlib import Path
from typing import Any

from .. import __version__

# Maps each flag that takes a value to the variable that it sets, and the unit to append.
_VALUES = {
    "--fusion-threshold-mb": ("HVCORE_FUSION_THRESHOLD", "M"),
    "--cycle-time-ms": ("HVCORE_BACKGROUND_DELAY", "ms"),
    "--cache-capacity": ("HVCORE_CACHE_CAPACITY", ""),
    "--timeline-filename": ("HVCORE_TIMELINE", ""),
    "--start-timeout": ("HVCORE_START_TIMEOUT", ""),
    "--stall-check-warning-time-seconds": ("HVCORE_STALL_WARNING", ""),
    "--stall-check-shutdown-time-seconds": ("HVCORE_TIMEOUT", ""),
    "--log-level": ("HVCORE_LOG_LEVEL", ""),
    "--network-interface": ("HVCORE_INTERFACE", ""),
}
# Maps each flag without a value to the variables that it sets.
_SWITCHES = {
    "--autotune": {"HVCORE_AUTOTUNE": "1"},
    "--no-autotune": {"HVCORE_AUTOTUNE": "0"},
    "--no-stall-check": {"HVCORE_STALL_WARNING": "0", "HVCORE_TIMEOUT": "0"},
    "--gloo": {"HOROVOD_CONTROLLER": "gloo"},
}
# These flags of horovodrun are accepted and ignored.
_WITHOUT_EFFECT = [
    "--disable-cache", "--hierarchical-allgather", "--hierarchical-allreduce",
    "--log-hide-timestamp", "--log-without-timestamp", "--mpi-threads-disable",
    "--no-hierarchical-allgather", "--no-hierarchical-allreduce", "--no-timeline-mark-cycles",
    "--stall-check", "--timeline-mark-cycles",
]  # fmt: skip
_GROWTH = "jobs shrink but do not grow; use --min-np, or restart from a checkpoint"
_TUNING = "use --autotune alone, which logs its result"
# Maps each flag of horovodrun that is rejected to what the user should do instead.
_ADVICE = {
    "--host-discovery-script": _GROWTH,
    "--max-np": _GROWTH,
    "--max-num-proc": _GROWTH,
    "--slots-per-host": "give the slots in -H or --hostfile",
    "--reset-limit": "use --min-np, since every reset loses a rank",
    "--blacklist-cooldown-range": _GROWTH,
    "--elastic-timeout": "use --start-timeout, which also limits a recovery",
    "--config-file": "use flags, or HVCORE_* variables",
    "--jsrun": "start the program with jsrun itself",
    "--tcp": "set NCCL_IB_DISABLE=1",
    "--network-interfaces": "name one with --network-interface",
    "--thread-affinity": "use taskset, or --binding-args with --mpi",
    "--num-nccl-streams": "a communicator has one stream; leave it out",
    "--gloo-timeout-seconds": "use --stall-check-shutdown-time-seconds",
    "--log-with-timestamp": "use --prefix-output-with-timestamp",
    "--autotune-log-file": _TUNING,
    "--autotune-warmup-samples": _TUNING,
    "--autotune-steps-per-sample": _TUNING,
    "--autotune-bayes-opt-max-samples": _TUNING,
    "--autotune-gaussian-process-noise": _TUNING,
}


class _Unsupported(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        flag = self.option_strings[0]
        parser.error(f"{flag} is not supported: {_ADVICE[flag]}")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _host(entry: str) -> tuple[str, int]:
    found = re.fullmatch(r"(\w[\w.@-]*)(?:(?:\s*:\s*|\s+slots\s*=\s*)(\d+))?", entry)
    if not found or int(found[2] or 1) < 1:
        raise argparse.ArgumentTypeError(f"{entry!r} is neither host:slots nor host slots=N")
    return found[1], int(found[2] or 1)


def _hosts(entries: list[str]) -> list[tuple[str, int]]:
    hosts = [_host(each.strip()) for each in entries if each.strip()]
    if not hosts:
        raise argparse.ArgumentTypeError("there is no host in it")
    return hosts


def _hostfile(path: str) -> list[tuple[str, int]]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8 text: {error}") from None
    return _hosts([line.partition("#")[0] for line in lines])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "hvrun", "hvrun -np RANKS [options] COMMAND...", allow_abbrev=False
    )
    add = parser.add_argument
    add("-v", "--version", action="version", version=__version__)
    add("-cb", "--check-build", action="store_true", help="list the backends that were built")
    add("-np", "--num-proc", type=_count, help="the number of ranks")
    add("--min-np", "--min-num-proc", type=_count, help="let the job go on with this many ranks")
    add("--output-filename", metavar="DIR", type=Path, help="also write DIR/rank.N/std{out,err}")
    add("--prefix-output-with-timestamp", action="store_true")
    add("--verbose", action="store_true", help="say what is started")

    mpi = parser.add_argument_group("handed to mpirun")
    places = mpi.add_mutually_exclusive_group()
    places.add_argument("-H", "--hosts", type=lambda text: _hosts(text.split(",")), help="a:2,b:4")
    places.add_argument("-hostfile", "--hostfile", dest="hosts", metavar="FILE", type=_hostfile)
    mpi.add_argument("--mpi", action="store_true", help="use mpirun on this host too")
    mpi.add_argument("--mpi-args", default="", help="further arguments for mpirun")
    mpi.add_argument("--binding-args", help="how mpirun binds ranks; by default it does not")
    mpi.add_argument("-p", "--ssh-port", type=_count)
    mpi.add_argument("-i", "--ssh-identity-file")

    settings = parser.add_argument_group("settings")
    for flag, (variable, _) in _VALUES.items():
        settings.add_argument(flag, dest=flag, metavar="VALUE", help=f"sets {variable}")
    for flag, variables in _SWITCHES.items():
        settings.add_argument(
            flag, dest=flag, action="store_true", help=f"sets {', '.join(variables)}"
        )
    for flag in _WITHOUT_EFFECT:
        add(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in _ADVICE:
        add(flag, action=_Unsupported, nargs="*", help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER)
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    """Returns the options, or exits with a message if they are invalid."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if options.check_build:
        return options
    if options.num_proc is None or not options.command:
        parser.error("give the number of ranks and a command: hvrun -np 4 python train.py")
    if options.min_np and options.min_np > options.num_proc:
        parser.error(f"--min-np is {options.min_np}, but -np is only {options.num_proc}")
    if options.hosts:
        slots = sum(count for _, count in options.hosts)
        if slots < options.num_proc:
            parser.error(f"-np is {options.num_proc}, but the hosts have only {slots} slots")
        if all(host in ("localhost", "127.0.0.1") for host, _ in options.hosts):
            options.hosts = None  # hvrun starts local ranks itself, without MPI.
    if (options.hosts or options.mpi) and options.min_np:
        parser.error("mpirun ends a job that loses a rank; --min-np works on one host, without it")
    return options


def variables_of(options: argparse.Namespace) -> dict[str, str]:
    """Returns the environment variables that the options set for every rank."""
    variables = {}
    for flag, (variable, unit) in _VALUES.items():
        if (value := getattr(options, flag)) is not None:
            variables[variable] = value + unit
    for flag, switched in _SWITCHES.items():
        variables.update(switched if getattr(options, flag) else {})
    return variables
