"""Runs the frozen Python programs of release 0.1.0; see tests/compatibility/README.md."""

import re

import pytest
from launching import HERE, PYTHON, hvrun

RELEASE = HERE.parents[1] / "tests/compatibility/0.1.0"


def test_documented_snippet(tmp_path):
    checks = "assert (weight == 3).all() and (bias == 1).all() and list(rows) == [0, 0, 1]\n"
    script = tmp_path / "snippet.py"
    script.write_text((RELEASE / "snippets/python_01.py").read_text() + checks)
    hvrun(3, PYTHON, script)


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_trainer_learns(framework):
    script = RELEASE / f"python/examples/train_{framework}.py"
    printed = hvrun(2, PYTHON, script, "--epochs", "1", "--samples", "6000").stdout
    assert float(re.search(r"test accuracy ([\d.]+)%", printed)[1]) > 60
