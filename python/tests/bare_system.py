"""Runs commands in a file system that holds only Python and what the manylinux tags promise."""

import re
import sys
import sysconfig
from pathlib import Path

from launching import run

INTERPRETER = Path(sys.executable).resolve()
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
MANYLINUX_LIBRARIES = [
    "libdl.so.2", "libgcc_s.so.1", "libm.so.6", "libpthread.so.0", "libresolv.so.2", "librt.so.1",
    "libstdc++.so.6", "libutil.so.1", "libz.so.1",
]  # fmt: skip


def libraries():
    """Returns the shared libraries that Python itself needs, and those of manylinux."""
    listing = run("ldd", INTERPRETER, *STANDARD_LIBRARY.glob("lib-dynload/*.so")).stdout
    of_python = set(map(Path, re.findall(r"(/\S+) \(0x", listing)))
    libc = next(each for each in of_python if each.name == "libc.so.6")
    return of_python | {libc.with_name(name) for name in MANYLINUX_LIBRARIES}


def bare_system(writable, *readable):
    """Returns the start of such a command. The system also has the folders that are given."""
    command = ["bwrap", "--die-with-parent", "--dev", "/dev", "--tmpfs", "/tmp"]
    command += ["--bind", "/proc", "/proc", "--bind", writable, writable, "--chdir", writable]
    for path in [INTERPRETER, STANDARD_LIBRARY, *libraries(), "/sys", *readable]:
        command += ["--ro-bind", path, path]
    return [*command, "--unsetenv", "PYTHONPATH", "--unsetenv", "LD_LIBRARY_PATH"]
