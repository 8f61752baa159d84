import pytest
from launching import HERE, PYTHON, hvrun


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("framework", ["numpy", "torch", "tensorflow"])
def test_suite(framework, ranks):
    files = sorted(HERE.glob(f"ranks/test_{framework}*.py"))
    done = hvrun(ranks, PYTHON, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *files)
    assert done.stdout.count(" passed") == ranks
