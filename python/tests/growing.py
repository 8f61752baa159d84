"""Starts the processes of a job that can grow, with the variables that a launcher would set."""

import json
import os
import secrets
from dataclasses import dataclass

from launching import HERE, PYTHON, run

ON_HOSTS = HERE.parents[1] / "scripts/on-hosts"


@dataclass
class Outcome:
    status: int
    output: str
    events: list[str]


def run_growing_job(
    directory, program, *arguments, first, newcomers="", hosts=None, imports="", **variables
):
    """Runs a process for each letter in `first` and `newcomers`, and returns their outcomes.

    With `hosts`, which has a test host for each letter, the job runs on the test hosts. The modules
    in `imports` are imported once for all processes.
    """
    shared = {"HVCORE_JOB": secrets.token_hex(8), "HVCORE_SECRET": secrets.token_hex(16)}
    shared |= {"HVCORE_GROWTH": "network" if hosts else "host", "HVCORE_ELASTIC_TIMEOUT": "60"}
    processes = []
    for rank, name in enumerate(first + newcomers):
        own = {"NAME": name, "HVCORE_LEAVE_FILE": f"{name}.leave"}
        own["HVCORE_STATUS_FILE"] = f"{name}.events"
        (directory / f"{name}.events").touch()
        if name in first:
            own |= {"HVCORE_RANK": str(rank), "HVCORE_SIZE": str(len(first))}
        else:
            own["HVCORE_JOB_HOSTS"] = "10.0.0.1" if hosts else "localhost"
        if hosts:
            own |= {"TEST_HOST": hosts[name], "HVCORE_ADDRESS": "10.0.0.1:29600"}
        processes.append(own)
    command = [ON_HOSTS] if hosts else []
    command += [PYTHON, HERE / "programs/fork_job.py", json.dumps(processes), f"numpy {imports}"]
    command += [HERE / "programs" / program, *arguments]
    run(*command, cwd=directory, env=os.environ | shared | variables)
    outcomes = {
        name: Outcome(
            int((directory / f"{name}.status").read_text()),
            (directory / f"{name}.output").read_text(),
            (directory / f"{name}.events").read_text().splitlines(),
        )
        for name in first + newcomers
    }
    for name, outcome in outcomes.items():  # pytest shows this if the test fails.
        print(f"--- {name}: status {outcome.status}, {outcome.events}\n{outcome.output}")
    return outcomes
