fusion_buffer buffer = comm.make_fusion_buffer(4 << 20);  // Collective; bytes on each rank.
tensor_view<float> gradient = buffer.allocate<float>({512, 784});
comm.allreduce(gradient);
assert(comm.stats().mapped_tensors == 1);
