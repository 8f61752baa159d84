"""Runs elastic jobs with real ranks. test_hvrun_ssh.py runs this on the test hosts."""

import os
import re
import signal
import socket
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import counting
import pytest
from launching import PYTHON, await_true, hvrun, is_running
from remote import is_clean, started

import hvcore

SCRIPT = ["--host-discovery-script", "cat hosts"]


class Rank(NamedTuple):
    host: str
    pid: int
    step: int


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    await_true(is_clean)


def set_hosts(text):
    Path("hosts.new").write_text(text)
    Path("hosts.new").rename("hosts")


class Training:
    """Follows the output of a job of counting.py."""

    def __init__(self, process):
        self.process = process
        self._read = 0

    def log(self):
        return Path("log").read_text()

    def await_text(self, text):
        await_true(lambda: text in self.log() or self.process.poll() is not None)
        assert text in self.log()

    def await_ranks(self, size):
        """Waits until the job next trains with that many ranks, and returns them in order."""
        pattern = re.compile(rf"<(\d+)/{size} (\w+) (\d+) (\d+)>")

        def lines():
            return list(pattern.finditer(self.log(), self._read))

        await_true(lambda: len(lines()) >= size or self.process.poll() is not None)
        found = lines()[:size]
        assert len(found) == size, self.log()
        self._read = found[-1].end()
        found.sort(key=lambda line: int(line[1]))
        return [Rank(line[2], int(line[3]), int(line[4])) for line in found]

    def finish(self):
        Path("stop").touch()
        assert self.process.wait(30) == 0


@contextmanager
def training(*flags):
    with (
        Path("log").open("w") as log,
        started(*flags, PYTHON, counting.__file__, stdout=log, stderr=log) as process,
    ):
        try:
            yield Training(process)
        finally:
            print(Path("log").read_text())


def pids(ranks):
    return [rank.pid for rank in ranks]


def test_the_job_follows_its_hosts():
    set_hosts("localhost:2\n")
    with training("-np", 2, "--max-np", 4, "--slots-per-host", 9, *SCRIPT) as job:
        first = job.await_ranks(2)

        set_hosts("localhost:2\nh1 is down\n")
        job.await_text("line 2, 'h1 is down'")
        set_hosts("\r\n h1 \r\nlocalhost:2\r\nh1\r\n")
        grown = job.await_ranks(4)
        assert pids(grown[:2]) == pids(first) and [each.host for each in grown[2:]] == ["h1"] * 2
        assert grown[3].step == grown[0].step > 0

        set_hosts("h1:2\n")  # Rank 0 leaves, so the next newcomer must find the job on h1.
        assert pids(job.await_ranks(2)) == pids(grown[2:])
        await_true(lambda: not any(map(is_running, pids(first))))
        set_hosts("h1:2\nh2:1\n")
        assert [each.host for each in job.await_ranks(3)] == ["h1", "h1", "h2"]
        job.finish()
        assert "blacklisted" not in job.log() and job.log().count("h1 is down") == 1


def test_a_failed_host_returns_after_its_cooldown_until_the_reset_limit():
    set_hosts("h1\nh2\n")
    with training("-np", 2, "--blacklist-cooldown-range", 1, 2, "--reset-limit", 2, *SCRIPT) as job:
        first = job.await_ranks(2)
        os.kill(first[0].pid, signal.SIGKILL)
        job.await_text("host h1 is blacklisted for 2 s")
        second = job.await_ranks(2)
        assert second[0].pid == first[1].pid and second[1].host == "h1"
        assert "/1 " not in job.log()  # The survivor waited, since the minimum is 2.

        os.kill(second[1].pid, signal.SIGKILL)
        assert job.process.wait(30) == 128 + signal.SIGKILL
        assert "reset limit of 2" in job.log() and not is_running(first[1].pid)


def test_a_stopped_rank_is_replaced(monkeypatch):
    monkeypatch.setenv("HVCORE_TIMEOUT", "4")
    monkeypatch.setenv("HVCORE_START_TIMEOUT", "5")
    set_hosts("localhost\nh1\nh2\n")
    with training("-np", 2, "--max-np", 2, *SCRIPT) as job:
        first = job.await_ranks(2)
        os.kill(first[1].pid, signal.SIGSTOP)
        job.await_text("killing rank 1")
        second = job.await_ranks(2)
        assert second[0].pid == first[0].pid and second[1].host == "h2"
        job.finish()


def test_an_unreachable_host_is_left_out_and_too_few_slots_end_the_job():
    set_hosts("h1 port=23\nh2:2\n")
    with training("-np", 2, "--max-np", 2, "--elastic-timeout", 1, *SCRIPT) as job:
        ranks = job.await_ranks(2)
        assert "host h1 is blacklisted for good" in job.log()
        set_hosts("h1\n")
        assert job.process.wait(30) == 1
        assert "needs 2 slots and has 0 after the elastic timeout of 1 s" in job.log()
        assert not any(map(is_running, pids(ranks)))


def test_a_script_that_fails_at_first_starts_nothing():
    for script, wanted in [
        ("echo no cluster >&2; exit 3", "exited with status 3: no cluster"),
        ("echo '$(touch ran)'", "line 1, '$(touch ran)'"),
        ("yes h1", "more than 1 MiB"),
    ]:
        done = hvrun(1, "--host-discovery-script", script, "touch", "ran", status=1)
        assert wanted in done.stderr
    assert not Path("ran").exists()


def test_a_function_returns_the_results_of_the_last_ranks():
    def replace_every_host():
        if socket.gethostname() == "h1":
            Path("next").write_text("localhost\nh2\n")
            Path("next").rename("hosts")
        elif counting.hvd.size() == 2 and counting.hvd.rank() == 0:
            Path("stop").touch()

    set_hosts("h1\n")
    results = hvcore.run(counting.train, [replace_every_host], host_discovery_script="cat hosts")
    ranks, hosts, steps = zip(*results, strict=True)
    assert ranks == (0, 1) and sorted(hosts) == ["h0", "h2"] and steps[0] == steps[1] > 1
