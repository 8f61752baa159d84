"""Uses the backends of the plugin for MPI, in a process in which mpi4py has initialised MPI."""

import numpy as np
import pytest
from mpi4py import MPI

import hvcore


def check(comm):
    ranks = sum(range(comm.size))
    for dtype in np.float32, np.float16:  # MPI adds the first type itself, and hvcore the second.
        values = np.full(1 << 20, comm.rank, dtype)
        assert (comm.allreduce(values) == ranks).all()
    sending = comm.send_async(np.array(comm.rank), (comm.rank + 1) % comm.size)
    assert comm.recv_new(hvcore.ANY_RANK)[0] == (comm.rank - 1) % comm.size
    sending.wait()
    with pytest.raises(hvcore.MismatchError):
        comm.allreduce(np.zeros(comm.rank))


for backend in hvcore.Backend.MPI, hvcore.Backend.SHM_AND_MPI:
    with hvcore.Communicator(backend=backend) as comm:
        assert (comm.rank, comm.size) == (MPI.COMM_WORLD.rank, 3)
        check(comm)
        if pair := comm.subgroup([0, 2]):
            check(pair)
        assert MPI.COMM_WORLD.allreduce(1) == 3
print("checked")
