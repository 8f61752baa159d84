"""Helps the cases that run under with-sshd, where all hosts' processes are visible."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from launching import HVRUN


def of_every_process(name):
    """Returns the contents of every process's file of that name in /proc."""
    contents = []
    for file in Path("/proc").glob(f"[0-9]*/{name}"):
        with suppress(OSError):
            contents.append(file.read_bytes())
    return contents


def is_clean():
    """Returns whether the other hosts have no process that ssh started, and no temporary file."""
    has_process = any(b"SSH_CONNECTION=10.0.0.1 " in each for each in of_every_process("environ"))
    return not has_process and not list(Path("/run").glob("tmp-h?/*"))


@contextmanager
def started(*arguments, **options):
    command = [HVRUN, "--ssh", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes | options) as job:
        try:
            yield job
        finally:
            job.kill()
