"""What the cases of Ray and of Spark share. They run on the first host of scripts/on-hosts."""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
H0, H1 = "10.0.0.1", "10.0.0.2"

_routes = Path("/proc/net/route").read_text().splitlines()[1:]
assert [line.split()[1] for line in _routes] == ["0000000A"], "this is not a test host"

# The driver and the workers import the trainer and rank_functions.py.
_paths = [str(HERE), str(ROOT / "python/examples")]
sys.path += _paths
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *_paths]))


def start_on(host, *command):
    """Starts a command on a test host. Killing the result kills all that the command started."""
    isolated = ["ip", "netns", "exec", host, "unshare", "--uts", "--pid", "--kill-child"]
    named = ["--mount-proc", "sh", "-c", f'hostname {host} && "$@"', "-"]
    return subprocess.Popen([*isolated, *named, *map(str, command)])


def examples_in(page):
    return re.findall(r"```py\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
