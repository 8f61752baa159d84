"""An elastic trainer that counts steps until rank 0 finds the file `stop`."""

import os
import socket
import time
from pathlib import Path

from hvcore import _horovod as hvd
from hvcore._horovod import elastic


@elastic.run
def count(state, on_step):
    print(f"<{hvd.rank()}/{hvd.size()} {socket.gethostname()} {os.getpid()} {state.step}>")
    while not hvd.broadcast_object(Path("stop").exists()):
        assert set(hvd.allgather_object(state.step)) == {state.step}
        state.step += 1
        assert state.step < 1000, "nothing has stopped the training"
        state.commit()
        on_step()
        time.sleep(0.05)
    return hvd.rank(), socket.gethostname(), state.step


def train(on_step=lambda: None):
    hvd.init()
    return count(elastic.ObjectState(step=0), on_step)


if __name__ == "__main__":
    train()
