"""Checks that programs written for torch.distributed train on hvcore as they do in one process."""

import os
import re
import subprocess

import pytest
from launching import HERE, HVRUN, PYTHON, hvrun, run

BACKEND = "hvcore"
ON_HOSTS = HERE.parents[1] / "scripts/on-hosts"
ON_TWO_HOSTS = HERE.parents[1] / "tests/launchers/on-two-hosts"


def on_one_host(launcher, ranks, *program):
    if launcher == "hvrun":
        return hvrun(ranks, *program)
    options = ["--no-python", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run(HVRUN.with_name(launcher), *options, *program)


def on_two_hosts(launcher, ranks, *program):
    if subprocess.run([ON_HOSTS, "true"], check=False).returncode == 77:
        pytest.skip("no network namespaces")
    # The ranks are on several hosts, so Open MPI must not be limited to loopback.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("OMPI_MCA")}
    return run(ON_HOSTS, ON_TWO_HOSTS, HVRUN.with_name(launcher), ranks, *program, env=variables)


# For any two of the three parameters, these jobs have every pair of values.
@pytest.mark.parametrize(
    ("launcher", "ranks", "hosts"),
    [("torchrun", 2, 1), ("hvrun", 4, 1), ("hvrun", 2, 2), ("torchrun", 4, 2)],
)
def test_each_kind_of_parallelism(tmp_path, launcher, ranks, hosts):
    start = on_one_host if hosts == 1 else on_two_hosts
    program = HERE / "programs/torch_distributed_training.py"
    done = start(launcher, ranks, PYTHON, program, BACKEND, tmp_path)
    host_of_rank = dict(re.findall(r"<rank (\d) on (\S+) matches>", done.stdout))
    assert (len(host_of_rank), len(set(host_of_rank.values()))) == (ranks, hosts)


def test_fine_tuning_through_accelerate():
    done = hvrun(2, PYTHON, HERE / "programs/torch_distributed_accelerate.py", BACKEND)
    assert "<2 ranks match>" in done.stdout
