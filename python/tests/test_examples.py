import re

import numpy as np
import pytest
from launching import HERE, PYTHON, hvrun, run


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_two_ranks_match_one_process(framework, tmp_path):
    command = [PYTHON, HERE.parent / f"examples/train_{framework}.py", "--epochs", "1", "--save"]
    run(*command, tmp_path / "one.npy")
    printed = hvrun(2, *command, tmp_path / "two.npy").stdout
    assert float(re.search(r"test accuracy ([\d.]+)%", printed)[1]) > 80
    np.testing.assert_allclose(
        np.load(tmp_path / "two.npy"), np.load(tmp_path / "one.npy"), atol=1e-4
    )
