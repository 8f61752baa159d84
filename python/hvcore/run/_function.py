"""Runs a Python function on every rank of a new job."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from .._errors import UsageError
from ._arguments import parse, variables_of
from ._call import OUTCOME_VARIABLE, RankError, first_error, pack_call, read_outcome
from ._discovery import DiscoveryError
from ._launch import Launch
from ._mpirun import mpirun_command
from ._output import Console, text_writer
from ._process_groups import ProcessGroups, describe_status
from ._rank import command_and_input

_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]

# mpirun has no channel to each rank, so this connects a rank to files in the directory $0.
_WITH_FILES = f"""
[ -f "$0/input" ] || {{ echo "use_mpi needs a directory that all hosts share: $0" >&2; exit 1; }}
{OUTCOME_VARIABLE}="$0/$RANK" exec "$@" <"$0/input"
"""


def run(
    func: Callable[..., _Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: _Path | None = None,
    host_discovery_script: _Path | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: _Path | None = None,
    disable_cache: bool | None = None,
    output_filename: _Path | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: _Path | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    *,
    elastic_timeout: float | None = None,
) -> list[_Result]:
    """Calls `func(*args, **kwargs)` on every rank of a new job, and returns the results by rank.

    Each rank is a new interpreter. The other parameters are those of `horovod.run`, and stand for
    hvrun's flags; docs/python-run.md lists them. Raises UsageError for a bad argument, and
    RankError if the job fails.
    """
    if use_gloo and use_mpi:
        raise UsageError("give only one of use_gloo and use_mpi")
    if hosts is not None and not isinstance(hosts, str):
        raise UsageError(f"hosts must be text such as 'a:2,b:4', not {hosts!r}")
    if cooldown_range is not None and len(cooldown_range) != 2:
        raise UsageError(f"cooldown_range must be two numbers of seconds, not {cooldown_range!r}")
    if network_interfaces is not None and not isinstance(network_interfaces, str):
        network_interfaces = ",".join(network_interfaces)
    values = {
        "--num-proc": unless_renamed(np, "np", num_proc, "num_proc"),
        "--min-np": unless_renamed(min_np, "min_np", min_num_proc, "min_num_proc"),
        "--max-np": unless_renamed(max_np, "max_np", max_num_proc, "max_num_proc"),
        "--slots-per-host": slots,
        "--reset-limit": reset_limit,
        "--elastic-timeout": elastic_timeout,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--host-discovery-script": host_discovery_script,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--mpi-args": mpi_args,
        "--network-interface": network_interfaces or network_interface,
    }
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    switches = {"--verbose": verbose, "--gloo": use_gloo, "--mpi": use_mpi or mpi_args}
    flags += [flag for flag, is_on in switches.items() if is_on]
    if cooldown_range is not None:
        flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)]
    interpreter = None if executable is None else os.fspath(executable)
    command, input_ = command_and_input(pack_call(func, args, kwargs), interpreter)
    options = parse([*flags, "--", *command], exits=False, prefers_mpirun=False)
    console = Console(timestamps=False, write=text_writer(sys.stdout, sys.stderr))
    if options.mpi:
        return _run_through_mpirun(options, input_, console)
    try:
        ending = Launch(options, variables_of(options), console, input_).run(forwards_signals=False)
    except DiscoveryError as error:
        raise RankError(str(error)) from None
    return ending.results(needs_all=not (options.min_np or options.limits))


def unless_renamed(old: int | None, old_name: str, new: int | None, new_name: str) -> int | None:
    if old is None:
        return new
    warnings.warn(f"{old_name} is deprecated; use {new_name}", DeprecationWarning, stacklevel=3)
    return old


def _run_through_mpirun(options: argparse.Namespace, input_: bytes, console: Console) -> list[Any]:
    parent = Path.cwd() if options.hosts else None
    directory = Path(tempfile.mkdtemp(prefix="hvrun.", dir=parent))
    with closing(ProcessGroups(directory)) as groups:
        (directory / "input").write_bytes(input_)
        options.command = ["/bin/sh", "-c", _WITH_FILES, str(directory), *options.command]
        command, environment = mpirun_command(options, variables_of(options))
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        mpirun = groups.start(command, env=environment, stdin=subprocess.DEVNULL, **pipes)
        for stream in pipes:
            console.follow(getattr(mpirun, stream), stream, "", None)
        try:
            status = groups.wait(mpirun)
        except KeyboardInterrupt:
            groups.send_signal(mpirun, signal.SIGTERM)  # mpirun then ends the ranks.
            groups.wait(mpirun)
            raise
        console.finish()
        files = [file for file in directory.iterdir() if file.name.isdecimal()]
        files.sort(key=lambda file: file.stat().st_mtime_ns)
        outcomes = {int(file.name): read_outcome(file.read_bytes()) for file in files}
    if error := first_error(outcomes):
        raise error
    if status != 0 or len(outcomes) < options.num_proc:
        returned = f"the function returned on {len(outcomes)} of {options.num_proc} ranks"
        raise RankError(f"mpirun {describe_status(status)}, and {returned}")
    return [outcomes[rank].result(rank) for rank in range(options.num_proc)]
