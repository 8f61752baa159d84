"""Runs the cases in clusters/, with real clusters of Ray and of Spark on test hosts."""

import subprocess

import pytest
from launching import HERE, PYTHON, run

ON_HOSTS = HERE.parents[1] / "scripts/on-hosts"


@pytest.mark.parametrize("cases", ["ray_cases.py", "spark_cases.py"])
def test_on_a_cluster(cases):
    if subprocess.run([ON_HOSTS, "true"], check=False).returncode == 77:
        pytest.skip("no network namespaces")
    # The cases share one cluster. A failed case may leave CPUs reserved, which later ones wait for.
    options = ["--verbose", "--exitfirst", "--timeout=100", "--basetemp=/run/pytest"]
    pytest_ = [PYTHON, "-m", "pytest", *options, HERE / "clusters" / cases]
    run(ON_HOSTS, HERE / "clusters/isolated", *pytest_)


@pytest.mark.parametrize(("extra", "module"), [("ray", "ray"), ("spark", "pyspark")])
def test_a_missing_extra_is_named(extra, module):
    program = f"import sys; sys.modules[{module!r}] = None; import hvcore.{extra}"
    said = run(PYTHON, "-c", program, status=1).stderr
    assert f"hvcore.{extra} needs {module}; install it with: pip install 'hvcore[{extra}]'" in said
