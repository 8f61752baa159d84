"""Functions for the ranks of jobs on Ray and on Spark."""

import os
import signal
import socket
import time

import numpy as np

from hvcore import _horovod as hvd
from hvcore._horovod import elastic


def total(value=1):
    summed = np.array([value])
    hvd.global_process_set.communicator().allreduce(summed)
    return summed.item()


def describe():
    """Returns the rank's place as the communicator sees it, after checking the variables."""
    hvd.init()
    names = ["HOROVOD_RANK", "WORLD_SIZE", "LOCAL_RANK", "HOROVOD_CROSS_RANK"]
    place = [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.cross_rank()]
    assert [int(os.environ[name]) for name in names] == place
    assert total() == hvd.size()
    return socket.gethostname(), hvd.rank(), hvd.local_rank(), os.environ["HOROVOD_HOSTNAME"]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_an_error():
    raise KeyError("no such layer")


def fail_on_rank_1(fail):
    hvd.init()
    total()
    if hvd.rank() == 1:
        fail()
    total()


def train(rank_to_kill=None):
    from train_torch_elastic import train

    def after_step(state):
        if state.step == 15 and int(os.environ["HOROVOD_RANK"]) == rank_to_kill:
            die()

    return train(epochs=1, samples=6000, after_step=after_step)


def check_training(reports, sizes):
    assert reports == [reports[0]] * sizes[-1]
    assert reports[0]["sizes"] == sizes
    assert reports[0]["visits"] == (1, 1)
    assert reports[0]["accuracy"] > 0.65


def log_sizes(state):
    from hvcore.ray import ray_logger

    ray_logger.log({"sizes": state.sizes})


def step_until(is_done, after_step):
    """Makes elastic steps until `is_done(sizes)`. Returns the sizes that the job has had."""
    hvd.init()

    @elastic.run
    def steps(state):
        state.sizes.append(hvd.size())
        while not is_done(state.sizes):
            assert total(state.step) == state.step * hvd.size()
            state.step += 1
            state.commit()
            after_step(state)
            time.sleep(0.05)
        return state.sizes

    return steps(elastic.ObjectState(step=0, sizes=[]))
