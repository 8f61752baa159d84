"""Makes the variables, and uses the files, by which a launcher adds ranks and removes them.

docs/growth.md describes them.
"""

from collections.abc import Iterable
from pathlib import Path

from ._limits import Limits

# These files lie in a directory that belongs to one worker.
LEAVE_FILE = "leave"
STATUS_FILE = "status"
STATUS_VARIABLE = "HVCORE_STATUS_FILE"
FILES = {"HVCORE_LEAVE_FILE": LEAVE_FILE, STATUS_VARIABLE: STATUS_FILE}

# The driver enforces the elastic timeout, which is the wait for slots. The ranks wait this many
# seconds longer, because a newcomer needs time to start.
_TIME_TO_START = 300


def growth_variables(limits: Limits, spans_hosts: bool = True) -> dict[str, str]:
    """Returns the variables that every worker of a job that can grow needs."""
    return {
        "HOROVOD_ELASTIC": "1",
        "HVCORE_GROWTH": "network" if spans_hosts else "host",
        "HVCORE_MIN_SIZE": str(limits.min_size),
        "HVCORE_ELASTIC_TIMEOUT": f"{min(limits.timeout, 1e7) + _TIME_TO_START:.0f}",
    }


def newcomer_variables(job_addresses: Iterable[str]) -> dict[str, str]:
    """Returns what makes a worker look for its job at these addresses, if there are any."""
    hosts = ",".join(dict.fromkeys(job_addresses))
    return {"HVCORE_JOB_HOSTS": hosts} if hosts else {}


def file_variables(directory: Path) -> dict[str, str]:
    return {name: str(directory / file) for name, file in FILES.items()}


def ask_to_leave(directory: Path) -> None:
    (directory / LEAVE_FILE).touch()


def status_lines(directory: Path) -> list[str]:
    """Returns the whole lines of a worker's status file."""
    try:
        return (directory / STATUS_FILE).read_text(errors="replace").split("\n")[:-1]
    except FileNotFoundError:
        return []
