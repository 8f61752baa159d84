"""Starts ranks through ssh. test_hvrun_ssh.py runs this on the test hosts."""

import os
import signal
import socket
import time

import pytest
from launching import PYTHON, await_true, hvrun, is_running, run
from remote import is_clean, of_every_process, started

import hvcore

# One child stays in the rank's process group, and one leaves it. All ignore SIGTERM and SIGHUP.
WITH_CHILDREN = 'trap "" TERM HUP; sleep 600 & a=$!; setsid sleep 600 & echo $$ $a $!; wait'


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    await_true(is_clean)


def pids_of(job, ranks):
    return [int(pid) for _ in range(ranks) for pid in job.stdout.readline().split(":")[1].split()]


def test_a_job_spans_hosts_without_mpirun(tmp_path):
    program = """
import array, os, socket, hvcore
comm = hvcore.Communicator()
place = [os.environ[name] for name in ("LOCAL_RANK", "GROUP_RANK", "HOROVOD_CROSS_RANK")]
print(socket.gethostname(), *place, comm.allreduce(array.array("i", [1]))[0], os.getcwd())
"""
    for tool in ["ssh", "sh", "env"]:
        (tmp_path / tool).symlink_to(f"/usr/bin/{tool}")
    flags = ["-H", "localhost,ann@h1:2", "-p", 2222, "-i", "/run/ssh/key", "--output-filename", "o"]
    environment = os.environ | {"PATH": str(tmp_path)}
    done = hvrun(3, *flags, PYTHON, "-c", program, cwd=tmp_path, env=environment)
    assert sorted(done.stdout.splitlines()) == [
        f"[0]<stdout>:h0 0 0 0 3 {tmp_path}",
        f"[1]<stdout>:h1 0 1 1 3 {tmp_path}",
        f"[2]<stdout>:h1 1 1 0 3 {tmp_path}",
    ]
    assert (tmp_path / "o/rank.2/stdout").read_text() == f"h1 1 1 0 3 {tmp_path}\n"


def test_arguments_variables_and_input_stay_as_they_are(tmp_path):
    texts = ["$(touch hacked)", "`x`; 'a' \"b\" \\", "two\nlines\n", "", "-n", "}", "é\udc81\1"]
    directory = tmp_path / "it's $HOME\n%s"
    directory.mkdir()
    script = 'printf "%s\\0" "$@" "$ODD" >out; cat >>out'
    environment = os.environ | {"ODD": "".join(texts), "UID": "7", "no name": "x"}
    text = "input\n" * 50000
    command = ["--ssh", "-H", "h1", "sh", "-c", script, "sh", *texts]
    hvrun(1, *command, cwd=directory, env=environment, input=text)
    assert os.fsdecode((directory / "out").read_bytes()).split("\0") == [
        *texts,
        "".join(texts),
        text,
    ]
    assert [each.name for each in directory.iterdir()] == ["out"]


def test_a_rank_keeps_the_variables_of_its_login():
    environment = os.environ | {"HOME": "/run", "USER": "bo", "LOGNAME": "bo", "TMPDIR": "/run"}
    command = ["--ssh", "-H", "h1", "sh", "-c", "echo $HOME $USER $LOGNAME $TMPDIR"]
    assert hvrun(1, *command, env=environment).stdout.endswith(":/run/home ann ann /run/tmp-h1\n")


def test_the_input_reaches_rank_0_after_the_job_has_started_again():
    done = hvrun(1, "--max-np", 1, "-H", "h1 port=23,h2", "cat", input="text\n")
    assert done.stdout == "[1]<stdout>:text\n"


def test_a_newcomer_can_reach_the_master_or_fail_to_open_its_output(tmp_path):
    (tmp_path / "hosts").write_text("localhost\n")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/rank.1").touch()
    script = """if [ $RANK = 0 ]; then printf 'localhost\\nh1\\nh2\\n' >new; mv new hosts
else echo $MASTER_ADDR >address; fi
until [ -s address ]; do sleep 0.1; done"""
    flags = ["--host-discovery-script", "cat hosts", "--output-filename", "out"]
    done = hvrun(1, *flags, "sh", "-c", script, cwd=tmp_path)
    assert "rank 1 could not be started" in done.stderr
    assert (tmp_path / "address").read_text() == "10.0.0.1\n"


def test_signals_arrive_and_nothing_secret_is_on_a_command_line():
    script = """trap 'echo usr1' USR1; trap 'echo int; exit 3' INT; echo "$HVCORE_SECRET $TOKEN"
while :; do sleep 0.1; done"""
    options = {
        "env": os.environ | {"TOKEN": "hunter2"},
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with started("-np", "1", "-H", "h1", "sh", "-c", script, **options) as job:
        secret, token = job.stdout.readline().partition(":")[2].encode().split()
        assert len(secret) == 64 and token == b"hunter2"
        assert not any(secret in line or token in line for line in of_every_process("cmdline"))
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.readline() == "[0]<stdout>:usr1\n"
        job.send_signal(signal.SIGINT)
        assert job.stdout.readline() == "[0]<stdout>:int\n"
        assert job.wait(30) == 128 + signal.SIGINT


def test_children_end_with_their_rank():
    done = hvrun(1, "--ssh", "-H", "h1", "sh", "-c", WITH_CHILDREN.removesuffix("; wait"))
    assert not any(is_running(int(pid)) for pid in done.stdout.split(":")[1].split())


@pytest.mark.parametrize("numbers", [[signal.SIGKILL], [signal.SIGTERM, signal.SIGHUP]])
def test_ranks_end_with_hvrun(numbers):
    with started("-np", "2", "-H", "h1,h2", "sh", "-c", WITH_CHILDREN) as job:
        pids = pids_of(job, 2)
        assert all(map(is_running, pids)) and not is_clean()
        for number in numbers:
            job.send_signal(number)
        assert job.wait(30) != 0
    await_true(lambda: not any(map(is_running, pids)))


def test_both_sides_give_up_a_cut_link_and_only_that():
    environment = os.environ | {"HVCORE_TIMEOUT": "4"}
    arguments = ["-np", "2", "--min-np", "1", "-H", "h1,h2", "sh", "-c", WITH_CHILDREN]
    with started(*arguments, env=environment) as job:
        lines = sorted(job.stdout.readline() for _ in range(2))
        kept, lost = ([int(pid) for pid in line.split(":")[1].split()] for line in lines)
        run("ip", "-n", "h2", "address", "del", "10.0.0.3/24", "dev", "eth0")
        try:
            await_true(lambda: not any(map(is_running, lost)))
            assert any("rank 1 on h2 was lost" in line for line in job.stderr)
        finally:
            run("ip", "-n", "h2", "address", "add", "10.0.0.3/24", "dev", "eth0")
        time.sleep(1)
        assert all(map(is_running, kept))


def test_failures_name_the_host():
    script = '[ "$RANK" = 0 ] || exit 255'
    done = hvrun(2, "--ssh", "-H", "h1,h2", "sh", "-c", script, status=255)
    assert "rank 1 on h2 exited with status 255" in done.stderr
    done = hvrun(1, "--ssh", "-H", "h1 port=23", "true", status=255)
    assert "Connection refused" in done.stderr and "on h1 could not be started" in done.stderr


def test_more_ranks_than_sshd_lets_log_in_at_once():
    done = hvrun(16, "--ssh", "-H", "h1:16", "printenv", "LOCAL_RANK")
    assert sorted(int(line.split(":")[1]) for line in done.stdout.splitlines()) == [*range(16)]


def test_a_function_runs_on_other_hosts(capsys):
    def train(data):
        print("no newline", end="")
        return socket.gethostname(), hvcore.Communicator().size, data[::-1]

    data = os.urandom(5 << 20)
    results = hvcore.run(train, [data], num_proc=2, hosts="h1,h0")
    assert results == [("h1", 2, data[::-1]), ("h0", 2, data[::-1])]
    assert "[0]<stdout>:no newline\n" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match=r"1 / 0.*\n(.*\n)?ZeroDivisionError"):
        hvcore.run(lambda: 1 / 0, hosts="h2")
