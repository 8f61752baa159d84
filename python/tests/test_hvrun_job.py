"""Checks what the loop of a job tells the user. These tests start no process."""

import queue
import signal
from unittest.mock import Mock

from hvcore.run._driver import Driver
from hvcore.run._job import Exit, Job
from hvcore.run._limits import Limits
from hvcore.run._process_groups import start_thread


class RunningJob:
    def __init__(self, size):
        self.driver = Driver(Limits(size, 1))
        self.driver.set_hosts({"a": size})
        self.started, self.said = queue.SimpleQueue(), queue.SimpleQueue()
        self.job = Job(self.driver, self.start, self.said.put)
        self.loop = start_thread(self.job.run)
        self.workers = [self.started.get(timeout=30) for _ in range(size)]

    def start(self, worker):
        self.started.put(worker)
        return Mock()

    def end_with(self, worker):
        self.job.exited(Exit(worker, 137, "was killed"))
        self.loop.join(30)
        assert not self.loop.is_alive()


def test_the_last_rank_is_killed_if_any_rank_has_answered_a_signal_by_leaving():
    running = RunningJob(3)
    running.job.forward(signal.SIGTERM)
    running.job.exited(Exit(running.workers[1], 0, "exited", ["left"]))
    running.job.exited(Exit(running.workers[2], 143, "was killed"))
    assert "the last rank cannot leave" in running.said.get(timeout=30)
    running.end_with(running.workers[0])


def test_the_others_are_not_said_to_go_on_if_they_are_only_newcomers():
    running = RunningJob(1)
    running.job.call_soon(lambda: running.driver.set_hosts({"a": 1, "b": 1}))
    newcomer = running.started.get(timeout=30)
    assert running.said.get(timeout=30) == "starting rank 1 on b"
    running.job.exited(Exit(running.workers[0], 1, "failed"))
    assert running.said.get(timeout=30) == "rank 0 failed"
    running.end_with(newcomer)
