"""Helps the cases that run under with-sshd, where all hosts' processes are visible."""

import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from launching import HVRUN


def command_lines():
    lines = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            lines.append(file.read_bytes())
    return lines


def is_clean():
    """Returns whether the other hosts have no agent, none of its helpers and none of its files."""
    is_left = re.compile(rb"(sh|sleep|tail|cat|dd)\0").match
    return not any(map(is_left, command_lines())) and not list(Path("/run").glob("tmp-h?/*"))


@contextmanager
def started(*arguments, **options):
    command = [HVRUN, "--gloo", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes | options) as job:
        try:
            yield job
        finally:
            job.kill()
