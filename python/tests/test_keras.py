"""Runs ranks/test_keras_*.py with each Keras and each backend."""

import os
import re

import pytest
from launching import HERE, PYTHON, hvrun

CONFIGURATIONS = {
    "keras_2": {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "1"},
    "keras_3_on_tensorflow": {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0"},
    "keras_3_on_torch": {"KERAS_BACKEND": "torch", "TF_USE_LEGACY_KERAS": "0"},
    "keras_3_on_jax": {"KERAS_BACKEND": "jax", "TF_USE_LEGACY_KERAS": "0"},
}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_suite(name):
    ranks = 3 if name == "keras_3_on_torch" else 2
    # The elastic tests come last, because they shrink the world.
    files = sorted(HERE.glob("ranks/test_keras_*.py"), key=lambda f: ("elastic" in f.name, f))
    command = [PYTHON, "-m", "pytest", "-qx", *files]
    done = hvrun(ranks, *command, env=os.environ | CONFIGURATIONS[name])
    assert done.stdout.count(" passed") == ranks
    assert not re.search(r"\d+ (skipped|xfailed)", done.stdout), done.stdout
