"""The elastic example gains c and d at step 150 of its 500, and b leaves at step 350."""

import json
import sys
from pathlib import Path

from gates import NAME, await_turn, let_in

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

from train_torch_elastic import hvd, train


def after_step(state):
    if state.step == 150:
        let_in("cd")
    elif state.step == 350 and NAME == "b":
        hvd.elastic.request_leave()


await_turn()
print(json.dumps(train(epochs=1, after_step=after_step) | {"local_size": hvd.local_size()}))
