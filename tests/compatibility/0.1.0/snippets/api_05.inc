std::vector<float> gradient(1000, 0.5F);
comm.allreduce(tensor_view(gradient), {.compression = compression::bfloat16});
assert(gradient[0] == 1.5F);
