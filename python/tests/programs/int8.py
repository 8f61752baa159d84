"""Sums with 8-bit compression in each framework, as one of two ranks on a network."""

import numpy as np
import tensorflow as tf
import torch

import hvcore
import hvcore.tensorflow as hvd_tf
import hvcore.torch as hvd

# The first element makes the scale 1, so the others are rounded to integers.
OWN = [126.0, 0.25, 2.75, -np.inf]
SUM = [252.0, 0.0, 6.0, -np.inf]

with hvcore.Communicator() as comm:
    assert comm.allreduce(np.float32(OWN), compression=hvcore.Compression.INT8).tolist() == SUM

hvd.init()
int8 = {"op": hvd.Sum, "compression": hvd.Compression.int8}
assert hvd.allreduce(torch.tensor(OWN), **int8).tolist() == SUM
assert hvd.grouped_allreduce([torch.tensor(OWN)] * 2, **int8)[1].tolist() == SUM
assert hvd.allreduce(torch.tensor(OWN), op=hvd.Sum)[1] == 0.5

weight = torch.zeros(4, requires_grad=True)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), [("weight", weight)], **int8)
weight.backward(torch.tensor(OWN))
optimizer.step()
assert (-weight).tolist() == SUM

total = hvd_tf.allreduce(tf.constant(OWN), op=hvd_tf.Sum, compression=hvd_tf.Compression.int8)
assert total.numpy().tolist() == SUM
print("checked")
