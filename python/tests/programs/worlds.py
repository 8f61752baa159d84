"""Makes worlds and process sets from rank lists and from mpi4py. It needs three ranks of mpirun."""

import torch
from mpi4py import MPI

import hvcore.torch as hvd

launched = MPI.COMM_WORLD.rank
hvd.init([2, 0])
assert (hvd.rank(), hvd.size()) == [(1, 2), (0, 1), (0, 2)][launched]
hvd.shutdown()

hvd.init(MPI.COMM_WORLD.Split(launched % 2))
assert hvd.allgather(torch.tensor([launched])).tolist() == [[0, 2], [1]][launched % 2]
hvd.shutdown()

last_two = hvd.ProcessSet(MPI.COMM_WORLD.Split(1 if launched else MPI.UNDEFINED))
hvd.init(process_sets=[last_two])
assert last_two.ranks == [1, 2]
print("finished")
