import signal
import subprocess

import pytest
from launching import HVRUN, PYTHON, await_true, hvrun, is_running, run

WITH_A_CHILD = "sleep 600 & echo $$ $!; wait"


def pids_in(text):
    return [int(pid) for line in text.splitlines() for pid in line.split(":")[1].split()]


def test_output_is_prefixed_and_copied(tmp_path):
    script = 'echo "$HVCORE_RANK of $HVCORE_SIZE"; printf "$0" >&2'
    done = hvrun(2, "--output-filename", tmp_path, "sh", "-c", script, "np; no newline")
    assert sorted(done.stdout.splitlines()) == ["[0]<stdout>:0 of 2", "[1]<stdout>:1 of 2"]
    assert "[1]<stderr>:np; no newline\n" in done.stderr
    assert (tmp_path / "rank.1/stdout").read_text() == "1 of 2\n"


def test_flags_become_variables():
    flags = "-H localhost:2 --fusion-threshold-mb 32 --cycle-time-ms 2.5 --autotune --gloo"
    flags += " --tcp --network-interfaces lo --min-np 1 --timeline-mark-cycles"
    printed = hvrun(1, *flags.split(), "env").stdout
    for wanted in ["FUSION_THRESHOLD=32M", "BACKGROUND_DELAY=2.5ms", "AUTOTUNE=1", "INTERFACE=lo"]:
        assert f"HVCORE_{wanted}\n" in printed
    assert "NCCL_IB_DISABLE=1\n" in printed and "HOROVOD_ELASTIC=1\n" in printed


def test_the_command_may_start_with_assignments():
    assert hvrun(1, "SEED=1 2", "printenv", "SEED").stdout == "[0]<stdout>:1 2\n"


def test_a_failure_is_named_and_ends_even_ranks_that_ignore_signals():
    script = f'[ "$HVCORE_RANK" = 1 ] && exit 7; trap "" TERM; {WITH_A_CHILD}'
    done = hvrun(3, "sh", "-c", script, status=7)
    assert "rank 1 (process" in done.stderr
    pids = pids_in(done.stdout)
    assert len(pids) == 4
    await_true(lambda: not any(map(is_running, pids)))


def test_a_signal_ends_a_job_whose_ranks_answer_it_by_leaving():
    program = """
import signal, time
from hvcore import _horovod as hvd
from hvcore._horovod import elastic
hvd.init()
signal.signal(signal.SIGTERM, lambda *_: elastic.request_leave())
@elastic.run
def train(state):
    print("training", flush=True)
    while True:
        state.commit()
        time.sleep(0.05)
train(elastic.ObjectState())
"""
    command = [HVRUN, "-np", "2", "--max-np", "2", PYTHON, "-c"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, program], **pipes) as job:
        assert (job.stdout.readline() + job.stdout.readline()).count("training") == 2
        job.terminate()
        try:
            assert "the last rank cannot leave" in job.communicate(timeout=60)[1]
        finally:
            job.kill()
        assert job.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_orphan_is_left(number):
    command = [HVRUN, "-np", "2", "sh", "-c", WITH_A_CHILD]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        pids = pids_in(job.stdout.readline() + job.stdout.readline())
        assert all(map(is_running, pids))
        job.send_signal(number)
        assert job.wait(30) in (128 + number, -number)
    await_true(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ("-np 0 true", "not a positive"),
        ("-np 2", "a command"),
        ("-np 2 --host-discovery-script ./find --mpi true", "cannot use --mpi"),
        ("-np 2 --config-file=a.yaml true", "HVCORE_*"),
        ("-np 5 -H a:2,b:2 true", "only 4 slots"),
        ("-np 1 -H=-oProxyCommand=x:1 true", "neither host:slots"),
        ("-np 1 --hostfile /no/such/file true", "/no/such/file"),
    ],
)
def test_bad_arguments_are_explained(arguments, wanted):
    assert wanted in run(HVRUN, *arguments.split(), status=2).stderr


def test_a_missing_program_is_named():
    assert "no-such-program" in hvrun(2, "no-such-program", status=127).stderr


def test_check_build():
    assert "[X] Shared memory" in run(HVRUN, "--check-build").stdout


def test_a_prompt_is_shown_before_its_answer():
    command = [HVRUN, "-np", "1", "sh", "-c", 'printf "go? "; read -r x; echo "$x"']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.read(16) == b"[0]<stdout>:go? "
        assert job.communicate(b"yes\n", timeout=30)[0] == b"yes\n"


def test_every_rank_that_fails_by_itself_is_named():
    done = hvrun(2, "sh", "-c", 'sleep "0.$HVCORE_RANK"; kill -9 $$', status=137)
    assert "rank 0 (process" in done.stderr and "rank 1 (process" in done.stderr
