"""Runs the cases in on_hosts/, which start ranks through a real sshd on test hosts."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from launching import HERE, PYTHON, run

from hvcore.run._agent import Decoder

ON_HOSTS = HERE.parents[1] / "scripts/on-hosts"


def run_cases(name):
    pytest_ = [PYTHON, "-m", "pytest", "-q", "--basetemp=/run/pytest", HERE / "on_hosts" / name]
    run(ON_HOSTS, HERE / "on_hosts/with-sshd", *pytest_)


def test_on_hosts():
    if subprocess.run([ON_HOSTS, "true"], check=False).returncode == 77:
        pytest.skip("no network namespaces")
    with ThreadPoolExecutor() as pool:  # The cases mostly wait, and each file has its own hosts.
        list(pool.map(run_cases, ["ssh_cases.py", "elastic_cases.py"]))


@pytest.mark.parametrize("step", [1, 2, 5, 100])
def test_messages_are_found_however_the_stream_is_cut(step):
    stream = b"a\1\1m\n\1mark status x y\nb\1mark outcome 8\n\1mark x\n\1mark exit 0\n"
    messages = []
    decode = Decoder("mark", lambda *message: messages.append(message))
    output = b"".join(decode(stream[at : at + step]) for at in range(0, len(stream), step))
    assert output == b"a\1\1m\nb"
    assert messages == [("status", b"x y"), ("outcome", b"\1mark x\n"), ("exit", b"0")]
