std::vector<int> own(comm.rank() + 1, comm.rank());
tensor<int> all = comm.allgather(tensor_view(own));
assert(all.size() == 6 && all[5] == 2);

auto [values, splits] = comm.alltoall(all.view(), {.splits = {1, 2, 3}});
assert(values.size() == 3 * splits[0]);

assert(comm.broadcast_bytes(comm.rank() == 0 ? "settings" : "") == "settings");
