"""A job without Horovod's interface admits b at step 2, and a leaves it at step 4."""

import numpy as np
from gates import NAME, await_turn, let_in

import hvcore

comm = hvcore.Communicator()
totals = []
membership = hvcore.Membership("totals", should_leave=lambda: NAME == "a" and len(totals) >= 4)
await_turn()
if comm.is_newcomer:
    totals = membership.enter(comm).tolist()
while len(totals) < 6:
    is_due = membership.settle(comm)
    while len(totals) < 6 and not is_due:
        totals.append(int(comm.allreduce(np.ones(1))[0]))
        if len(totals) == 2:
            let_in("b")
        is_due = membership.check(comm)
    if is_due:
        membership.resize(comm, lambda: bytes(totals))
comm.barrier()
membership.finish()
print(totals, comm.rank, comm.size, comm.is_newcomer)
