"""Starts ranks on other hosts, through the mpirun of Open MPI, MPICH or Intel MPI."""

import argparse
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from .._errors import UsageError
from ._environment import is_forwarded, job_environment
from ._hosts import Host, fill
from ._rank_script import rank_command

# Runs a rank's command and copies its output to files. The arguments are the directory, the number
# of digits in a rank's name, and the command.
_COPY_OUTPUT = """
printf -v own '%s/rank.%0*d' "$0" "$1" "$OMPI_COMM_WORLD_RANK" && mkdir -p "$own" && shift &&
exec "$@" > >(tee "$own/stdout") 2> >(tee "$own/stderr" >&2)
"""


def needs_mpirun(options: argparse.Namespace) -> bool:
    """Returns whether mpirun starts a job although --mpi was not given."""
    hosts = options.hosts or []
    if options.ssh or options.min_np or options.limits or not shutil.which("mpirun"):
        return False
    if getattr(options, "--gloo"):
        return not all(host.is_local for host in hosts)
    # Even if the only host is this one, the program may be one that needs MPI's launcher.
    return not all(host.is_loopback and host.is_local for host in hosts)


def _ssh_arguments(options: argparse.Namespace) -> str:
    if re.search(r"\s", options.ssh_identity_file or ""):
        raise UsageError("mpirun cannot pass on a path with a space; name the key in ~/.ssh/config")
    port = ["-p", str(options.ssh_port)] if options.ssh_port else []
    identity = ["-i", options.ssh_identity_file] if options.ssh_identity_file else []
    return " ".join(port + identity)


def _unnamed_file(lines: list[str]) -> str:
    """Returns a path to `lines` that stays valid in mpirun, and leaves nothing to remove."""
    descriptor = os.memfd_create("hvrun-hosts", flags=0)
    os.write(descriptor, "".join(f"{line}\n" for line in lines).encode())
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _hosts_for_open_mpi(hosts: list[Host]) -> list[str]:
    if not any(host.user or host.port or host.is_ipv6 for host in hosts):
        return ["-H", ",".join(f"{host.name}:{host.slots}" for host in hosts)]
    # Only a hostfile can hold those.
    lines = []
    for host in hosts:
        if not re.fullmatch(r"[\w-]*", host.user or ""):
            raise UsageError(
                f"Open MPI cannot log in as {host.user}; name the user in ~/.ssh/config"
            )
        port = f" port={host.port}" if host.port else ""
        lines.append(f"{host.login} slots={host.slots}{port}")
    return ["--hostfile", _unnamed_file(lines)]


def _hosts_for_hydra(hosts: list[Host]) -> list[str]:
    for host in hosts:
        if host.is_ipv6:
            raise UsageError(f"this MPI takes no IPv6 address; give a name for {host.name}")
        if host.port:
            raise UsageError(f"this MPI takes no port= for {host.name}; use -p or ~/.ssh/config")
    return [f"{host.login}:{host.slots}" for host in hosts]


def _for_open_mpi(
    options: argparse.Namespace, environment: dict[str, str], version: str
) -> list[str]:
    arguments = ["--allow-run-as-root", "--tag-output", "--map-by", "slot"]
    arguments += _hosts_for_open_mpi(options.hosts)
    if ssh := _ssh_arguments(options):
        arguments += ["--mca", "plm_rsh_args", ssh]
    if options.prefix_output_with_timestamp:
        arguments.append("--timestamp-output")
    if options.output_filename and re.search(r"\) [1-4]\.", version):
        arguments += ["--output-filename", str(options.output_filename)]
    elif options.output_filename:
        # Open MPI 5 loses output if it finds that another host has made a directory first.
        directory, digits = options.output_filename.absolute(), len(str(options.num_proc - 1))
        options.command = [
            "bash",
            "-c",
            _COPY_OUTPUT,
            str(directory),
            str(digits),
            *options.command,
        ]
    for name in environment:
        if is_forwarded(name):
            arguments += ["-x", name]
    return arguments


def _for_hydra(options: argparse.Namespace) -> list[str]:
    if options.prefix_output_with_timestamp or options.output_filename:
        raise UsageError("with this MPI, direct the output by --mpi-args='-outfile-pattern FILE'")
    return ["-prepend-rank"]


def _for_mpich(options: argparse.Namespace, environment: dict[str, str]) -> list[str]:
    if ssh := _ssh_arguments(options):
        environment["HYDRA_LAUNCHER_EXTRA_ARGS"] = ssh
    hosts = ",".join(_hosts_for_hydra(options.hosts or []))
    return [*_for_hydra(options), *(["-hosts", hosts] if hosts else [])]


def _for_intel_mpi(options: argparse.Namespace, environment: dict[str, str]) -> list[str]:
    if ssh := _ssh_arguments(options):
        environment["I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"] = ssh
    if not options.hosts:
        return _for_hydra(options)
    machines = _unnamed_file(_hosts_for_hydra(options.hosts))  # Intel's -hosts takes no slots.
    return [*_for_hydra(options), "-machinefile", machines]


def _address_of_rank_0(hosts: list[Host]) -> str:
    """Returns a name of the first host that the other hosts can use too."""
    if hosts[0].is_loopback and not all(host.is_loopback for host in hosts):
        return socket.gethostname()
    return hosts[0].name


def mpirun_command(
    options: argparse.Namespace, variables: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Returns the command and the environment of an mpirun that starts the job.

    Raises UsageError if mpirun cannot do what the options say.
    """
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        raise UsageError("--mpi needs mpirun, which is not on PATH")
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False)
    is_intel = "Intel" in version.stdout
    is_open_mpi = not is_intel and "HYDRA" not in version.stdout
    hosts = options.hosts or [Host("localhost", options.num_proc)]
    if is_open_mpi:
        # Open MPI gives the first ranks to this host, wherever it stands in the list.
        hosts = options.hosts = sorted(hosts, key=lambda host: not host.is_this_host())
    hosts = fill(hosts, options.num_proc)
    environment = job_environment(_address_of_rank_0(hosts), variables)
    for name in [each for each in environment if each.startswith("OMPI_COMM_WORLD_")]:
        del environment[name]  # Those of an outer job would take precedence over Hydra's.
    program = options.command[0]
    if not shutil.which(program) and shutil.which(program, path=Path.cwd()):
        options.command[0] = f"./{program}"  # mpirun looks there too, but a shell does not.
    command = [mpirun, "-np", str(options.num_proc)]
    if is_open_mpi:
        command += _for_open_mpi(options, environment, version.stdout)
    elif is_intel:
        command += _for_intel_mpi(options, environment)
    else:
        command += _for_mpich(options, environment)
    if options.binding_args is not None:
        command += shlex.split(options.binding_args)
    elif is_intel:
        environment.setdefault("I_MPI_PIN", "off")
    else:
        command += ["--bind-to", "none"]
    command += shlex.split(options.mpi_args)
    if options.verbose:
        print("hvrun:", shlex.join(command + options.command), file=sys.stderr, flush=True)
    return command + rank_command(options.command, hosts), environment
