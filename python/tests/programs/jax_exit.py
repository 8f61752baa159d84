"""Rank 0 ends while its compiled collective is still to run. The argument says what goes wrong."""

import sys

import numpy as np

import hvcore._horovod as hvd

hvd.init()
fault = sys.argv[1]

if hvd.rank() == 1:  # This rank saves the time to import JAX.
    comm = hvd.global_process_set.communicator()
    if fault == "exception":
        comm.barrier(name="only the end of rank 0 stops this")
    own = np.ones(2 if fault == "mismatch" else 1, np.float32)
    try:
        print("sum", comm.grouped_allreduce([own], name="jax")[0])
    except hvd.HorovodInternalError as error:
        print(repr(error))
else:
    import jax

    from hvcore.jax import allreduce

    @jax.jit
    def late(x, zeros):
        return x + jax.lax.fori_loop(0, 20, lambda _, each: each @ each, zeros)[0, 0]

    x = np.ones(1, np.float32)
    total = jax.jit(lambda x: allreduce(x, op=hvd.Sum)).lower(x).compile()
    total(late(x, np.zeros((600, 600), np.float32)))
    if fault == "exception":
        raise RuntimeError("the script has a bug")
