"""Runs the collective tests of ranks/ on every rank of a job."""

import os
import re

import pytest
from launching import HERE, PYTHON, hvrun


def run_suite(ranks, *arguments):
    done = hvrun(ranks, PYTHON, "-m", "pytest", "-qx", *arguments)
    assert done.stdout.count(" passed") == ranks
    assert not re.search(r"\d+ (skipped|xfailed)", done.stdout), done.stdout


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("framework", ["numpy", "torch", "tensorflow"])
def test_suite(framework, ranks):
    files = sorted(HERE.glob(f"ranks/test_{framework}*.py"))
    run_suite(ranks, *files)


def test_jax_on_three_ranks():
    run_suite(3, HERE / "ranks/test_jax.py")


def test_jax_on_two_ranks():
    """Compiling takes most of the time, so this leaves out what does not depend on the size."""
    run_suite(2, HERE / "ranks/test_jax.py", "-k", "results_and_derivatives or one_process")


def test_int8_compression_on_a_network(tmp_path):
    environment = os.environ | {
        "HVCORE_BACKEND": "gloo",
        "HVCORE_INTERFACE": "lo",
        "HVCORE_RENDEZVOUS_DIR": str(tmp_path),
    }
    done = hvrun(2, PYTHON, HERE / "programs/int8.py", env=environment)
    assert done.stdout.count("checked") == 2
