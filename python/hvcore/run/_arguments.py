"""Parses hvrun's command line, which follows that of horovodrun."""

import argparse
import math
import os
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .._errors import UsageError
from . import _flags
from ._environment import seconds_in
from ._hosts import parse_host_list, read_hostfile
from ._limits import Limits
from ._mpirun import needs_mpirun


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _Rejected(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        flag = self.option_strings[0]
        parser.error(f"{flag} is not supported: {_flags.REJECTED[flag]}")


class _Ignored(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> None:
        flag = self.option_strings[0]
        print(f"hvrun: {flag} has no effect: {_flags.IGNORED_VALUES[flag]}", file=sys.stderr)


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _whole_number(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _seconds(text: str) -> float:
    if (seconds := seconds_in(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return seconds


def _interface(text: str) -> str:
    if "," in text:
        raise argparse.ArgumentTypeError(
            "a list is not supported: name one interface, or none to let each rank use the one "
            "that leads to rank 0"
        )
    return text


def _add_elastic_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("elastic jobs").add_argument
    add("--min-np", "--min-num-proc", type=_count, help="let the job go on with this many ranks")
    add("--max-np", "--max-num-proc", type=_count, help="let the job grow to this many ranks")
    add("--host-discovery-script", metavar="COMMAND", help="prints a host:slots on each line")
    add("--slots-per-host", metavar="N", type=_count, help="for hosts that it prints alone")
    add("--reset-limit", metavar="N", type=_whole_number, help="the most changes of the ranks")
    add("--elastic-timeout", metavar="SECONDS", type=_seconds, help="the longest wait for slots")
    add(
        "--blacklist-cooldown-range",
        metavar=("LOW", "HIGH"),
        nargs=2,
        type=_seconds,
        help="let a host on which a rank has failed come back after this many seconds",
    )


def _parser(kind: type[argparse.ArgumentParser]) -> argparse.ArgumentParser:
    parser = kind("hvrun", "hvrun -np RANKS [options] COMMAND...")
    add = parser.add_argument
    add("-v", "--version", action="version", version=__version__)
    add("-cb", "--check-build", action="store_true", help="list the backends that were built")
    add("-np", "--num-proc", type=_count, help="the number of ranks")
    add("--output-filename", metavar="DIR", type=Path, help="also write DIR/rank.N/std{out,err}")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true")
    add("--verbose", action="store_true", help="say what is started")

    _add_elastic_flags(parser)

    remote = parser.add_argument_group("other hosts")
    places = remote.add_mutually_exclusive_group()
    places.add_argument("-H", "--hosts", "--host", type=parse_host_list, help="a:2,b:4")
    places.add_argument("-hostfile", "--hostfile", dest="hosts", metavar="FILE", type=read_hostfile)
    starters = remote.add_mutually_exclusive_group()
    starters.add_argument("--mpi", action="store_true", help="use mpirun on this host too")
    starters.add_argument("--ssh", action="store_true", help="use ssh even if there is an mpirun")
    remote.add_argument("--mpi-args", default="", help="further arguments for mpirun")
    remote.add_argument("--binding-args", help="how mpirun binds ranks; by default it does not")
    remote.add_argument("-p", "--ssh-port", type=_count)
    remote.add_argument("-i", "--ssh-identity-file")

    settings = parser.add_argument_group("settings")
    settings.add_argument(
        "--network-interface",
        "--network-interfaces",
        metavar="NAME",
        type=_interface,
        help="sets HVCORE_INTERFACE",
    )
    for flag, (variable, _) in _flags.VALUES.items():
        settings.add_argument(flag, dest=flag, metavar="VALUE", help=f"sets {variable}")
    for flag, variables in _flags.SWITCHES.items():
        settings.add_argument(
            flag, dest=flag, action="store_true", help=f"sets {', '.join(variables)}"
        )
    for flag in _flags.IGNORED_SWITCHES:
        add(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in _flags.IGNORED_VALUES:
        add(flag, action=_Ignored, help=argparse.SUPPRESS)
    for flag in _flags.REJECTED:
        add(flag, action=_Rejected, nargs=0 if flag == "--jsrun" else "?", help=argparse.SUPPRESS)
    return parser


def _values_after(parser: argparse.ArgumentParser, word: str) -> int:
    """Returns how many values follow `word`, which is a flag or an abbreviation of one."""
    actions = parser._option_string_actions
    meant = [word] if word in actions else [flag for flag in actions if flag.startswith(word)]
    counts = [actions[flag].nargs for flag in meant]
    return max((count if isinstance(count, int) else 1 for count in counts), default=0)


def _split(parser: argparse.ArgumentParser, arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns hvrun's own arguments, and the command.

    argparse must not see the command, because it would reject any flag in it that is an ambiguous
    abbreviation of hvrun's, such as --log.
    """
    own, rest = [], list(arguments)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if rest and word in ("--mpi-args", "--binding-args"):
            own.append(f"{word}={rest.pop(0)}")  # argparse would take the value for a flag.
        else:
            count = _values_after(parser, word)
            own += [word, *rest[:count]]
            del rest[:count]
    return own, rest


def _elastic_timeout(options: argparse.Namespace) -> float:
    seconds: float | None = options.elastic_timeout
    for name in ["HVCORE_ELASTIC_TIMEOUT", "HOROVOD_ELASTIC_TIMEOUT"]:
        if seconds is None and (text := os.environ.get(name, "").strip()):
            seconds = seconds_in(text)
            if seconds is None:
                raise UsageError(f"{name} is {text!r}, which is not a number of seconds")
    return Limits.timeout if seconds is None else seconds or math.inf


def _limits(options: argparse.Namespace) -> Limits | None:
    """Returns the limits of a job that can gain ranks, or None for any other job."""
    script, cooldown = options.host_discovery_script, options.blacklist_cooldown_range
    can_grow = bool(script or options.max_np or cooldown)
    if script is not None and (options.hosts or not script.strip()):
        raise UsageError("--host-discovery-script needs a command, and replaces -H and --hostfile")
    for flag, has_no_effect, reason in [
        ("--slots-per-host", options.slots_per_host and not script, "there is no discovery script"),
        ("--elastic-timeout", options.elastic_timeout and not can_grow, "the job cannot grow"),
    ]:
        if has_no_effect:
            print(f"hvrun: {flag} has no effect: {reason}", file=sys.stderr)
    if not can_grow:
        return None
    if options.max_np and options.max_np < options.num_proc:
        raise UsageError(f"--max-np is {options.max_np}, but -np is {options.num_proc}")
    return Limits(
        start_size=options.num_proc,
        min_size=options.min_np or options.num_proc,
        max_size=options.max_np,
        timeout=_elastic_timeout(options),
        reset_limit=options.reset_limit,
        cooldown=cooldown and tuple(cooldown),
    )


def parse(
    arguments: list[str], exits: bool = True, prefers_mpirun: bool = True
) -> argparse.Namespace:
    """Returns the options. If they are invalid, it exits with a message or raises UsageError.

    In the result, `mpi` says whether mpirun starts the ranks, and `limits` whether the job can
    grow. `hosts` is None if all ranks run on this host.
    """
    parser = _parser(argparse.ArgumentParser if exits else _RaisingParser)
    own, command = _split(parser, arguments)
    options = parser.parse_args(own)
    if options.check_build:
        return options
    if options.num_proc is None or not command:
        parser.error("give the number of ranks and a command: hvrun -np 4 python train.py")
    # horovodrun gives the command to a shell, so it may start with assignments.
    options.command = ["env", *command] if re.match(r"[A-Za-z_]\w*=", command[0]) else command
    if options.min_np and options.min_np > options.num_proc:
        parser.error(f"--min-np is {options.min_np}, but -np is only {options.num_proc}")
    if options.hosts:
        slots = sum(host.slots for host in options.hosts)
        if slots < options.num_proc:
            parser.error(
                f"-np is {options.num_proc}, but the hosts have only {slots} slots; a host has one "
                "unless you give more, as in host:4, [IPv6]:4 or host slots=4"
            )
    try:
        options.limits = _limits(options)
    except UsageError as error:
        parser.error(str(error))
    if options.mpi and (options.min_np or options.limits):
        parser.error("mpirun ends a job that loses a rank, so an elastic job cannot use --mpi")
    options.mpi = options.mpi or (prefers_mpirun and needs_mpirun(options))
    if options.hosts and not options.limits:
        # mpirun gets this host's other names as they were given.
        hosts = options.hosts
        if all((host.is_loopback or not options.mpi) and host.is_local for host in hosts):
            options.hosts = None
    return options


def variables_of(options: argparse.Namespace) -> dict[str, str]:
    """Returns the environment variables that the options set for every rank."""
    variables = {}
    for flag, (variable, unit) in _flags.VALUES.items():
        if (value := getattr(options, flag)) is not None:
            variables[variable] = value + unit
    for flag, switched in _flags.SWITCHES.items():
        variables.update(switched if getattr(options, flag) else {})
    if options.network_interface is not None:
        variables["HVCORE_INTERFACE"] = options.network_interface
    if options.min_np:
        variables["HOROVOD_ELASTIC"] = "1"
    return variables
