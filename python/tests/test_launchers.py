"""Runs the cases of tests/launchers that need Python, on test hosts."""

import os
import subprocess
from pathlib import Path

import pytest
from launching import HERE, HVRUN, PYTHON, run

ROOT = HERE.parent.parent
PROBE = """
import array, hvcore
comm = hvcore.Communicator()
one = array.array("i", [1])
comm.allreduce(one)
assert one[0] == comm.size
name = comm.backend.name.lower().replace("_and_", "+")
print(f"rank {comm.rank} of {comm.size} on {name}.", flush=True)
"""


@pytest.fixture
def probe(tmp_path):
    if subprocess.run([ROOT / "scripts/on-hosts", "true"], check=False).returncode == 77:
        pytest.skip("no network namespaces")
    (tmp_path / "probe.py").write_text(PROBE)
    return [PYTHON, tmp_path / "probe.py"]


def run_cases(name, *arguments):
    # The ranks are on several hosts, so Open MPI must not be limited to loopback.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("OMPI_MCA")}
    run(ROOT / "scripts/on-hosts", ROOT / "tests/launchers" / name, *arguments, env=variables)


def test_torchrun_on_two_hosts(probe):
    run_cases("torchrun-cases", Path(PYTHON).with_name("torchrun"), *probe)


def test_hvrun_on_two_hosts(probe):
    peers = [ROOT / "build/peers" / name / "bin" for name in ("openmpi", "impi")]
    if not all(peer.exists() for peer in peers):
        pytest.skip("Open MPI 5 and Intel MPI are missing; `.ci/run python install` gets them")
    run_cases("hvrun-cases", HVRUN, *peers, *probe)
