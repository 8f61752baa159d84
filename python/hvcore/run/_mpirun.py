"""Starts ranks on other hosts, through the mpirun of Open MPI, MPICH or Intel MPI."""

import argparse
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
from typing import NoReturn

# Variables with these prefixes describe hvrun's own host, and would be wrong on the others.
_NOT_FORWARDED = ("BASH_FUNC_", "CUDA_VISIBLE_DEVICES", "HOSTNAME", "OLDPWD", "SSH_")

# Runs a rank's command and copies its output to files. The arguments are the directory, the number
# of digits in a rank's name, and the command.
_COPY_OUTPUT = """
printf -v own '%s/rank.%0*d' "$0" "$1" "$OMPI_COMM_WORLD_RANK" && mkdir -p "$own" && shift &&
exec "$@" > >(tee "$own/stdout") 2> >(tee "$own/stderr" >&2)
"""


def _ssh_arguments(options: argparse.Namespace) -> str:
    port = ["-p", str(options.ssh_port)] if options.ssh_port else []
    identity = ["-i", options.ssh_identity_file] if options.ssh_identity_file else []
    return " ".join(port + identity)


def _for_open_mpi(
    options: argparse.Namespace, environment: dict[str, str], version: str
) -> list[str]:
    arguments = ["--allow-run-as-root", "--tag-output", "--map-by", "slot"]
    hosts = options.hosts or [("localhost", options.num_proc)]
    arguments += ["-H", ",".join(f"{host}:{slots}" for host, slots in hosts)]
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
        if name.isidentifier() and not name.startswith(_NOT_FORWARDED):
            arguments += ["-x", name]
    return arguments


def _for_hydra(options: argparse.Namespace) -> list[str]:
    if options.prefix_output_with_timestamp or options.output_filename:
        sys.exit("hvrun: with this MPI, direct the output by --mpi-args='-outfile-pattern FILE'")
    return ["-prepend-rank"]


def _for_mpich(options: argparse.Namespace, environment: dict[str, str]) -> list[str]:
    if ssh := _ssh_arguments(options):
        environment["HYDRA_LAUNCHER_EXTRA_ARGS"] = ssh
    hosts = ",".join(f"{host}:{slots}" for host, slots in options.hosts or [])
    return [*_for_hydra(options), *(["-hosts", hosts] if hosts else [])]


def _for_intel_mpi(options: argparse.Namespace, environment: dict[str, str]) -> list[str]:
    if ssh := _ssh_arguments(options):
        environment["I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"] = ssh
    if not options.hosts:
        return _for_hydra(options)
    # Intel's -hosts takes no slots. This file has no name, and mpirun inherits its descriptor.
    machines = os.memfd_create("hvrun-hosts", flags=0)
    os.write(machines, "".join(f"{host}:{slots}\n" for host, slots in options.hosts).encode())
    return [*_for_hydra(options), "-machinefile", f"/proc/{os.getpid()}/fd/{machines}"]


def _rendezvous_variables(options: argparse.Namespace) -> dict[str, str]:
    """Returns defaults for the variables by which ranks find each other on UCX or Gloo."""
    variables = {"HVCORE_JOB": f"hvrun-{secrets.token_hex(8)}"}
    first_host = options.hosts[0][0].rpartition("@")[2] if options.hosts else "localhost"
    if options.hosts and first_host in ("localhost", "127.0.0.1"):
        first_host = socket.gethostname()
    return {**variables, "MASTER_ADDR": first_host}


def exec_mpirun(options: argparse.Namespace, variables: dict[str, str]) -> NoReturn:
    """Replaces this process by an mpirun that starts the job."""
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        sys.exit("hvrun: other hosts need mpirun, which is not on PATH; or use torchrun or srun")
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False)
    environment = {**_rendezvous_variables(options), **os.environ, **variables}
    is_intel = "Intel" in version.stdout
    command = [mpirun, "-np", str(options.num_proc)]
    if is_intel:
        command += _for_intel_mpi(options, environment)
    elif "HYDRA" in version.stdout:
        command += _for_mpich(options, environment)
    else:
        command += _for_open_mpi(options, environment, version.stdout)
    if options.binding_args is not None:
        command += shlex.split(options.binding_args)
    elif is_intel:
        environment.setdefault("I_MPI_PIN", "off")
    else:
        command += ["--bind-to", "none"]
    command += shlex.split(options.mpi_args)
    command += options.command
    if options.verbose:
        print("hvrun:", shlex.join(command), file=sys.stderr, flush=True)
    os.execve(mpirun, command, environment)
