std::vector<float> gradient(100, 1);
std::int64_t examples = 32;
comm.grouped_allreduce({tensor_view(gradient), tensor_view(&examples, {})}, {.name = "step"});
assert(examples == 96);

std::vector<any_tensor> all =
    comm.grouped_allgather({tensor_view(gradient), tensor_view(&examples, 1)});
assert(all[1].view<std::int64_t>().size() == 3);
