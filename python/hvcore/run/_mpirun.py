"""Ranks on other hosts, which Open MPI's or MPICH's mpirun starts."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from typing import NoReturn

# These describe the host that hvrun is on.
_NOT_FORWARDED = ("BASH_FUNC_", "CUDA_VISIBLE_DEVICES", "HOSTNAME", "OLDPWD", "SSH_")


def _ssh_arguments(options: argparse.Namespace) -> str:
    port = ["-p", str(options.ssh_port)] if options.ssh_port else []
    identity = ["-i", options.ssh_identity_file] if options.ssh_identity_file else []
    return " ".join(port + identity)


def _for_open_mpi(options: argparse.Namespace, environment: dict[str, str]) -> list[str]:
    arguments = ["--allow-run-as-root", "--tag-output", "--map-by", "slot"]
    hosts = options.hosts or [("localhost", options.num_proc)]
    arguments += ["-H", ",".join(f"{host}:{slots}" for host, slots in hosts)]
    if ssh := _ssh_arguments(options):
        arguments += ["--mca", "plm_rsh_args", ssh]
    if options.prefix_output_with_timestamp:
        arguments.append("--timestamp-output")
    if options.output_filename:
        arguments += ["--output-filename", str(options.output_filename)]
    for name in environment:
        if name.isidentifier() and not name.startswith(_NOT_FORWARDED):
            arguments += ["-x", name]
    return arguments


def _for_hydra(options: argparse.Namespace, environment: dict[str, str]) -> list[str]:
    if options.prefix_output_with_timestamp or options.output_filename:
        sys.exit("hvrun: with MPICH, direct the output by --mpi-args='-outfile-pattern FILE'")
    if ssh := _ssh_arguments(options):
        environment["HYDRA_LAUNCHER_EXTRA_ARGS"] = ssh
    hosts = ",".join(f"{host}:{slots}" for host, slots in options.hosts or [])
    return ["-prepend-rank", *(["-hosts", hosts] if hosts else [])]


def hand_over(options: argparse.Namespace, variables: dict[str, str]) -> NoReturn:
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        sys.exit("hvrun: other hosts need mpirun, which is not on PATH; or use torchrun or srun")
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False)
    environment = {**os.environ, **variables}
    for_its_kind = _for_hydra if "HYDRA" in version.stdout else _for_open_mpi
    command = [mpirun, "-np", str(options.num_proc), *for_its_kind(options, environment)]
    command += [*shlex.split(options.binding_args), *shlex.split(options.mpi_args)]
    command += options.command
    if options.verbose:
        print("hvrun:", shlex.join(command), file=sys.stderr, flush=True)
    os.execve(mpirun, command, environment)
