"""Installs the wheel of scripts/build-wheel in a bare system, and runs jobs on test hosts there."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

import pytest
from bare_system import INTERPRETER, bare_system
from launching import HERE, run

ROOT = HERE.parent.parent
ON_HOSTS = ROOT / "scripts/on-hosts"
PACKAGES = Path(sysconfig.get_path("platlib"))


@pytest.fixture(scope="module")
def wheel():
    wheels = list(ROOT.glob(f"dist/hvcore-*-cp3{sys.version_info.minor}-manylinux*.whl"))
    if not wheels:
        pytest.skip("there is no wheel; scripts/build-wheel makes one")
    return max(wheels, key=lambda each: each.stat().st_mtime)


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """Returns the command of a Python in the bare system, which has the wheel installed."""
    if subprocess.run([ON_HOSTS, "true"], check=False).returncode == 77:
        pytest.skip("no network namespaces")
    home = tmp_path_factory.mktemp("environment")
    run(INTERPRETER, "-m", "venv", "--without-pip", home)
    # The environment borrows pip, NumPy and PyTorch from this one.
    (packages,) = home.glob("lib/*/site-packages")
    for entry in PACKAGES.iterdir():
        if not entry.name.startswith(("hvcore", "mpi4py", "__pycache__")):
            (packages / entry.name).symlink_to(entry)
    visible = PACKAGES, wheel, HERE / "programs"
    command = [*bare_system(home, *visible), home / "bin/python"]
    run(*command, "-m", "pip", "install", "--no-index", "--no-compile", wheel)
    return command


def test_it_holds_one_library_and_the_licences(wheel):
    names = [Path(name).name for name in ZipFile(wheel).namelist()]
    assert [name for name in names if name.startswith("lib")] == ["libhvcore_gloo.so"]
    assert {"LICENSE", "LICENSE.gloo", "LICENSE.nanobind", "LICENSE.robin-map"} <= set(names)


def test_no_symbol_has_a_name_of_another_gloo(wheel, tmp_path):
    ZipFile(wheel).extractall(tmp_path)
    symbols = run("nm", "--dynamic", "--demangle", *tmp_path.glob("hvcore/*.so")).stdout
    assert "hvcore_gloo::transport::tcp::CreateDevice" in symbols
    assert "gloo::" not in symbols.replace("hvcore_gloo::", "")


def test_missing_libraries_are_named_only_when_they_are_needed(python):
    assert "checked" in run(*python, HERE / "programs/missing_libraries.py").stdout


def test_collectives_and_messages_on_two_hosts(python):
    done = run(ON_HOSTS, "--ranks", "011", *python, HERE / "programs/two_hosts.py")
    assert done.stdout.count("checked") == 3


def test_beside_torchs_gloo_in_either_order(python):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "TORCH_USE_RTLD_GLOBAL": "1"}
    done = run(ON_HOSTS, "--ranks", "01", *python, HERE / "programs/two_gloos.py", env=variables)
    assert done.stdout.count("checked") == 2
