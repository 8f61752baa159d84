"""Prints how many extra copies of its state a rank holds in a sync, or in an admission."""

import os
import re
from pathlib import Path

import numpy as np

from hvcore import _horovod as hvd
from hvcore._horovod import elastic

SIZE = 64 << 20  # This is so large that the allocator gives the memory back when it is freed.


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@elastic.run
def train(state):
    if hvd.size() == 1:
        gates.let_in("b")
        state.commit()


hvd.init()
state = elastic.ObjectState(weights=np.full(SIZE, hvd.rank() + 1, np.uint8))
state.weights.flags.writeable = False
Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
before = resident_bytes("VmRSS")
if "HVCORE_GROWTH" in os.environ:
    import gates

    gates.await_turn()
train(state)
print("extra copies", round((resident_bytes("VmHWM") - before) / SIZE), "of", state.weights[-1])
