"""Runs the GPU tests on the stand-in for CUDA, and checks that PyTorch's jobs need no GPU."""

import os

import pytest
from launching import HERE, HVRUN, PYTHON, hvrun, run

ON_STAND_IN = os.environ | {"PYTHONPATH": str(HERE / "stand_in"), "HVCORE_LOG_LEVEL": "info"}


@pytest.mark.parametrize("gpus", ["0,1,2", "0"])
def test_suite(gpus):
    tests = "-m", "pytest", "-qxs", HERE / "ranks/test_cupy.py"
    done = hvrun(3, PYTHON, *tests, env=ON_STAND_IN | {"CUDA_VISIBLE_DEVICES": gpus})
    assert done.stdout.count(" passed") == 3
    assert ("they use CUDA IPC" in done.stderr) == (gpus == "0")


def lose_a_rank(action, **options):
    program = PYTHON, HERE / "programs/gpu_failure.py", action
    return run(HVRUN, "-np", 3, "--min-np", 2, *program, env=ON_STAND_IN, **options)


def test_an_elastic_job_commits_no_rubbish_of_an_aborted_collective():
    assert lose_a_rank("recover").stdout.count(f"weights {{{3.0 * 3 * 2 * 2}}}") == 2


def test_a_failure_that_only_a_stream_has_seen_fails_the_program():
    done = lose_a_rank("ignore", status=1)
    assert "a collective on the GPU failed: rank 1" in done.stderr


def test_init_does_not_start_cuda():
    script = """
import os, torch, hvcore.torch as hvd
hvd.init()
assert hvd.nccl_built() and hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == 2
assert hvd.global_process_set.communicator()._native.takes_cuda()
assert not torch.cuda.is_initialized()
"""
    # The dynamic linker lists every library that a process looks for, even if it finds none.
    done = hvrun(2, PYTHON, "-c", script, env=os.environ | {"LD_DEBUG": "files"})
    searches = [line for line in done.stderr.splitlines() if "file=libcuda.so" in line]
    assert not any("hvcore" in line for line in searches), searches
