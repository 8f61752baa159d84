"""A job of NumPy ranks that follows a plan, such as 3+bc,6-a.

At step 3 the newcomers b and c arrive, and at step 6 a leaves. With ~ it is told to leave through
its file, and with ! it dies. The letter of a newcomer may also give it a fault.
"""

import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
from gates import NAME, await_turn, let_in

from hvcore import _horovod as hvd
from hvcore._horovod import elastic

PLAN = {int(step): rest for step, *rest in re.findall(r"(\d+)(\W)(\w+)", sys.argv[1])}
OTHER_MODEL, DIES_WHILE_LOADING, EARLY_COLLECTIVE, STOPPED = "xyzs"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def signal_to(name, number):
    os.kill(int(Path(f"{name}.pid").read_text()), number)


class Fuse:
    """Travels with its class and the sender's globals, so it cannot use NAME."""

    def __getstate__(self):
        return os.getpid()

    def __setstate__(self, sender):
        if os.environ["NAME"] == DIES_WHILE_LOADING and sender != os.getpid():
            die()


class OwnState(elastic.State):
    def __init__(self, **values):
        super().__init__()
        self.names = list(values)
        vars(self).update(values)

    def save(self):
        self.saved = {name: getattr(self, name) for name in self.names}

    def restore(self):
        vars(self).update(self.saved)

    def sync(self):
        vars(self).update(hvd.broadcast_object({name: getattr(self, name) for name in self.names}))


Path(f"{NAME}.pid").write_text(str(os.getpid()))
hvd.init()
is_newcomer = elastic.is_newcomer()
assert is_newcomer == ("HVCORE_JOB_HOSTS" in os.environ)
hvd.barrier()
if NAME == EARLY_COLLECTIVE:
    hvd.broadcast_object(1)
pair = hvd.add_process_set([1, 2]) if "sets" in sys.argv else None
extra = {"bias": 0} if NAME == OTHER_MODEL else {}
state_class = OwnState if "own" in sys.argv else elastic.ObjectState
state = state_class(step=0, weights=np.zeros(50_000), sizes=(), fuse=Fuse(), **extra)
if "callback" in sys.argv:
    state.register_reset_callbacks([lambda: print("reset to", sum(hvd.allgather_object(1)))])
steps_here = []


@elastic.run
def train(state):
    comm = hvd.global_process_set.communicator()
    while state.step < 12:
        action, names = PLAN.get(state.step, "  ")
        if action == "!" and NAME in names:
            if "replace" in sys.argv:
                Path("c.gate").touch()
            die()
        state.weights = state.weights + comm.allreduce(np.ones(50_000)) / comm.size
        state.sizes += (comm.size,)
        steps_here.append(state.step)
        state.step += 1
        if action == "+":
            let_in(names)
            if names == STOPPED:
                signal_to(STOPPED, signal.SIGSTOP)
        elif action == "-" and NAME in names:
            elastic.request_leave()
        elif action == "~" and NAME in names:
            Path(f"{NAME}.leave").touch()
        # Every third step is a commit, so a resize may come between two commits.
        state.commit() if state.step % 3 == 0 else state.check_host_updates()
    if "late" in sys.argv:
        let_in("b")


await_turn()
train(state)
if hvd.rank() == 0 and Path(f"{STOPPED}.pid").exists():
    signal_to(STOPPED, signal.SIGKILL)
assert (state.weights == 12).all()
print("ranks", "".join(hvd.allgather_object(NAME)), "sizes", "".join(map(str, state.sizes)))
print("repeated", len(steps_here) - len(set(steps_here)))
if pair is not None:
    members = hvd.allgather_object(NAME, process_set=pair) if pair.included() else None
    print("pair", pair.ranks, members)
