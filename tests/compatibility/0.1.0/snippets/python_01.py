import numpy as np
import hvcore

comm = hvcore.Communicator()  # The ranks of hvrun, mpirun, srun or torchrun; else one.
weight, bias = np.ones((32, 32), np.float32), np.ones(32, np.float32)

request = comm.allreduce_async(weight, name="weight")  # In place; named calls in any order.
comm.allreduce(bias, name="bias", op=hvcore.ReduceOp.AVERAGE)
request.wait()
rows = comm.allgather(np.arange(comm.rank))  # A new tensor, of the input's framework.
