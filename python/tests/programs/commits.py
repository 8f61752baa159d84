"""Scenarios of a job whose state is NumPy's. usage: commits.py SCENARIO"""

import os
import signal
import sys
import time

import numpy as np

from hvcore import _horovod as hvd
from hvcore._horovod import elastic

hvd.init()
FIRST_RANK = hvd.rank()


class OwnSync(elastic.ObjectState):
    def sync(self):
        super().sync()


def resume_after_uneven_commits(state):
    """Rank 1 has made one commit more than rank 0 when rank 2 dies."""

    @elastic.run
    def train(state):
        if hvd.size() == 2:
            return state.step, state.commit_count()
        for _ in range(2 if FIRST_RANK == 1 else 1):
            state.step += 1
            state.commit()
        hvd.barrier()
        if FIRST_RANK == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        state.step = -1
        return hvd.barrier()

    print("resumed from", train(state))


def newest():
    resume_after_uneven_commits(elastic.ObjectState(step=0))


def own_sync():
    resume_after_uneven_commits(OwnSync(step=0))


def disk():
    """Takes three more steps in each run."""
    state = elastic.ObjectState(step=0, weights=np.zeros(20_000), **dict.fromkeys(sys.argv[2:]))
    state.write_commits_to("commits")
    state.commit()

    @elastic.run
    def train(state):
        for _ in range(3):
            state.step += 1
            state.weights += 1
            state.commit()

    train(state)
    print("at", state.step, state.commit_count(), set(state.weights.tolist()))


def stall():
    """Rank 1 is held up past the timeout in the first attempt, or with `always` in each."""
    attempts = []

    @elastic.run
    def train(state):
        attempts.append(hvd.size())
        if FIRST_RANK == 1 and (len(attempts) == 1 or "always" in sys.argv):
            time.sleep(2 * float(os.environ["HVCORE_TIMEOUT"]))
        hvd.barrier()

    try:
        train(elastic.ObjectState(step=0))
    finally:
        print("attempts", attempts)


globals()[sys.argv[1]]()
