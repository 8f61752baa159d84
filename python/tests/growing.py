"""Starts the processes of a job that can grow, with the variables that a launcher would set."""

import os
import secrets
import shlex
from dataclasses import dataclass

from launching import HERE, PYTHON, run


@dataclass
class Outcome:
    status: int
    output: str
    events: list[str]


def run_growing_job(directory, program, *arguments, first, newcomers="", hosts=None, **variables):
    """Runs a process for each letter in `first` and `newcomers`, and returns their outcomes.

    With `hosts`, which has a test host's number for each letter, the job runs on the test hosts.
    """
    shared = {"HVCORE_JOB": secrets.token_hex(8), "HVCORE_SECRET": secrets.token_hex(16)}
    shared |= {"HVCORE_GROWTH": "network" if hosts else "host", "HVCORE_ELASTIC_TIMEOUT": "60"}
    if hosts:
        shared["HVCORE_ADDRESS"] = "10.0.0.1:29600"
    lines = []
    for rank, name in enumerate(first + newcomers):
        own = {"NAME": name, "HVCORE_STATUS_FILE": directory / f"{name}.events"}
        own["HVCORE_LEAVE_FILE"] = directory / f"{name}.leave"
        if name in first:
            own |= {"HVCORE_RANK": rank, "HVCORE_SIZE": len(first)}
        else:
            own["HVCORE_JOB_HOSTS"] = "10.0.0.1" if hosts else "localhost"
        own["HVCORE_STATUS_FILE"].touch()
        command = ["env", *(f"{key}={value}" for key, value in own.items())]
        command += ["ip", "netns", "exec", f"h{hosts[name]}"] if hosts else []
        command += ["timeout", "-sKILL", "200", PYTHON, HERE / "programs" / program, *arguments]
        words = shlex.join(map(str, command))
        lines.append(f"({words} >{name}.output 2>&1; echo $? >{name}.status) &")
    on_hosts = [HERE.parents[1] / "scripts/on-hosts"] if hosts else []
    script = "\n".join([*lines, "wait"])
    run(*on_hosts, "sh", "-c", script, cwd=directory, env=os.environ | shared | variables)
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
