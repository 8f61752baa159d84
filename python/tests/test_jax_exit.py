"""Ends programs of JAX whose collectives are still running."""

from launching import HERE, PYTHON, hvrun

PROGRAM = HERE / "programs/jax_exit.py"


def test_a_rank_finishes_a_collective_whose_result_it_does_not_read():
    assert "sum [2.]" in hvrun(2, PYTHON, PROGRAM, "none").stdout


def test_a_failure_that_nobody_has_seen_fails_the_job():
    done = hvrun(2, PYTHON, PROGRAM, "mismatch", status=1)
    assert "a compiled collective failed: MismatchError" in done.stderr


def test_a_rank_that_has_raised_does_not_wait_for_its_collectives():
    done = hvrun(2, PYTHON, PROGRAM, "exception", status=1)
    assert "PeerError" in done.stderr and "Timeout" not in done.stderr
