std::vector<float> x(10, static_cast<float>(comm.rank())), y(10);
comm.allreduce(tensor_view(x), tensor_view(y), {.op = reduce_op::max, .postscale = 0.5});
assert(y[0] == 1);

tensor<float> shard = comm.reducescatter(tensor_view(x.data(), {5, 2}), {.op = reduce_op::average});
assert(shard.extent(0) == shard_rows(5, comm.rank(), comm.size()).count && shard[0] == 1);

comm.reduce(tensor_view(x), {.root = 2});
assert(comm.rank() != 2 || x[0] == 3);
