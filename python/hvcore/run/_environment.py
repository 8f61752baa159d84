"""Makes the variables that tell a rank about its job: hvcore's, Horovod's and torchrun's.

TORCHELASTIC_RUN_ID is never set. With it, hvcore would take a job of mpirun for one of torchrun,
and would not use MPI.
"""

import os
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


def _free_port() -> int:
    """Returns a random port that is free on this host, unless none can be found."""
    for _ in range(100):
        port = secrets.choice(_MASTER_PORTS)
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            break
    return port


def _inherited() -> dict[str, str]:
    """Returns hvrun's environment, without what describes a job of which hvrun is itself a rank."""
    stale = {"HOROVOD_ELASTIC"}.union(*VARIABLES_OF_FACT.values())
    # Without a job's name, a size of 1 is the user's request that each process run alone.
    if "HVCORE_JOB" in os.environ or os.environ.get("HVCORE_SIZE") != "1":
        stale.update(["HVCORE_RANK", "HVCORE_SIZE"])
    if "RANK" in os.environ or "HVCORE_RANK" in os.environ:
        stale.update(["HVCORE_JOB", "MASTER_ADDR", "MASTER_PORT"])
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
        "MASTER_PORT": str(_free_port()),
    }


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
