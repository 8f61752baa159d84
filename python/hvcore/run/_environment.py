"""Makes the variables that tell a rank about its job: hvcore's, Horovod's and torchrun's.

TORCHELASTIC_RUN_ID is never set. With it, hvcore would take a job of mpirun for one of torchrun,
and would not use MPI.
"""

import os
import re
import secrets
import socket
from contextlib import suppress

from ._layout import Place

# Maps each field of a Place to the variables that hold it.
VARIABLES_OF_FACT = {
    "rank": ["HOROVOD_RANK", "RANK", "ROLE_RANK"],
    "size": ["HOROVOD_SIZE", "WORLD_SIZE", "ROLE_WORLD_SIZE"],
    "local_rank": ["HOROVOD_LOCAL_RANK", "LOCAL_RANK"],
    "local_size": ["HOROVOD_LOCAL_SIZE", "LOCAL_WORLD_SIZE"],
    "cross_rank": ["HOROVOD_CROSS_RANK"],
    "cross_size": ["HOROVOD_CROSS_SIZE"],
    "host_index": ["GROUP_RANK"],
    "host_count": ["GROUP_WORLD_SIZE"],
    "host_name": ["HOROVOD_HOSTNAME"],
}

# These ports lie below the ephemeral ports of Linux, so that no connection takes the chosen one
# before rank 0 listens on it, and below those on which hvcore's own ranks meet.
_MASTER_PORTS = range(15000, 20000)
_RENDEZVOUS_PORTS = range(20000, 29000)

# Variables with these prefixes describe hvrun's own host, and would be wrong on the others.
_NOT_FORWARDED = ("BASH_FUNC_", "CUDA_VISIBLE_DEVICES", "HOSTNAME", "OLDPWD", "SSH_")
# These describe the login, which may be another user's under ssh.
_OF_LOGIN = ("HOME", "LOGNAME", "TMPDIR", "USER")

_SECONDS_IN_UNIT = {
    "us": 1e-6,
    "ms": 1e-3,
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hour", "hours"], 3600),
}


def is_forwarded(name: str) -> bool:
    """Returns whether ranks on other hosts get this variable."""
    return name.isascii() and name.isidentifier() and not name.startswith(_NOT_FORWARDED)


def is_forwarded_by_ssh(name: str) -> bool:
    return is_forwarded(name) and name not in _OF_LOGIN


def seconds_in(duration: str) -> float | None:
    """Reads a duration such as `90` or `2 min`. Returns None for any other text."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", duration.strip().lower())
    if found and found[2] in _SECONDS_IN_UNIT:
        return float(found[1]) * _SECONDS_IN_UNIT[found[2]]
    return None


def _free_port(ports: range) -> int:
    """Returns a random port that is free on this host, unless none can be found."""
    for _ in range(100):
        port = secrets.choice(ports)
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            break
    return port


def _inherited() -> dict[str, str]:
    """Returns hvrun's environment, without what describes a job of which hvrun is itself a rank."""
    stale = {"HOROVOD_ELASTIC", "HVCORE_JOB_HOSTS", "HVCORE_LEAVE_FILE", "HVCORE_STATUS_FILE"}
    stale.update(*VARIABLES_OF_FACT.values())
    # Without a job's name, a size of 1 is the user's request that each process run alone.
    if "HVCORE_JOB" in os.environ or os.environ.get("HVCORE_SIZE") != "1":
        stale.update(["HVCORE_RANK", "HVCORE_SIZE"])
    if "RANK" in os.environ or "HVCORE_RANK" in os.environ:
        stale.update(["HVCORE_JOB", "HVCORE_ADDRESS", "MASTER_ADDR", "MASTER_PORT"])
        stale.update(["HVCORE_GROWTH", "HVCORE_MIN_SIZE", "HVCORE_ELASTIC_TIMEOUT"])
    return {
        name: value
        for name, value in os.environ.items()
        if name not in stale and not name.startswith("TORCHELASTIC_")
    }


def new_job_name() -> str:
    return f"hvrun-{secrets.token_hex(8)}"


def job_variables(first_host: str) -> dict[str, str]:
    """Returns the name, the secret and the meeting place of a new job.

    Rank 0 runs on `first_host`.
    """
    return {
        "HVCORE_JOB": new_job_name(),
        "HVCORE_SECRET": secrets.token_hex(32),
        "MASTER_ADDR": first_host,
        "MASTER_PORT": str(_free_port(_MASTER_PORTS)),
    }


def network_variables(first_host: str) -> dict[str, str]:
    """Returns what makes the ranks of a job meet over the network, at rank 0 on `first_host`."""
    host = f"[{first_host}]" if ":" in first_host else first_host
    return {"HVCORE_ADDRESS": f"{host}:{_free_port(_RENDEZVOUS_PORTS)}"}


def job_environment(first_host: str, variables: dict[str, str]) -> dict[str, str]:
    """Returns the environment that all ranks share, with `variables` in it.

    Rank 0 runs on `first_host`. The user's own choice of a meeting place or a secret is kept.
    """
    environment = _inherited() | variables
    for name, value in job_variables(first_host).items():
        if not environment.get(name, "").strip():
            environment[name] = value
    return environment


def rank_variables(place: Place) -> dict[str, str]:
    """Returns the variables that give a rank its place in the job."""
    variables = {"HVCORE_RANK": str(place.rank), "HVCORE_SIZE": str(place.size)}
    for fact, names in VARIABLES_OF_FACT.items():
        variables.update(dict.fromkeys(names, str(getattr(place, fact))))
    return variables
