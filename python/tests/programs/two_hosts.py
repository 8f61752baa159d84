"""Runs collectives and messages on the backend that the wheel chooses between hosts."""

import os

import numpy as np

import hvcore


def check(comm):
    assert comm.backend == hvcore.Backend.SHM_AND_GLOO
    successor, predecessor = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for length in 3, 1 << 20:  # Only long tensors pass through Gloo.
        base = np.arange(length)
        total = comm.allreduce(base + comm.rank)
        assert (total == comm.size * base + sum(range(comm.size))).all()
        assert (comm.broadcast(base * comm.rank, root=1) == base).all()
        rows = comm.allgather((base + comm.rank)[None])
        assert (rows == base + np.arange(comm.size)[:, None]).all()
        sending = comm.send_async(base + comm.rank, successor)
        assert (comm.recv_new(predecessor)[0] == base + predecessor).all()
        sending.wait()


with hvcore.Communicator() as comm:
    assert comm.size == 3 and comm.local_size == (1 if comm.rank == 0 else 2)
    check(comm)
    if pair := comm.subgroup([0, 2]):
        check(pair)

# Under `srun --mpi=pmix`, a source install would choose MPI. The wheel cannot count on it.
rank, size = os.environ.pop("HVCORE_RANK"), os.environ.pop("HVCORE_SIZE")
del os.environ["HVCORE_ADDRESS"], os.environ["HVCORE_JOB"]
os.environ.update(SLURM_PROCID=rank, PMIX_RANK=rank, SLURM_STEP_NUM_TASKS=size)
os.environ.update(SLURM_JOB_ID="1", SLURM_STEP_ID="0", SLURM_STEP_NUM_NODES="2")
os.environ.update(MASTER_ADDR="10.0.0.1")
with hvcore.Communicator() as comm:
    assert comm.size == 3
    check(comm)
print("checked")
