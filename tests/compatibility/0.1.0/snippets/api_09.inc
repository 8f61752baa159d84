std::vector<int> own(comm.rank()), all;
comm.allgather(tensor_view(own), [&](const shape& extents) {
  all.resize(extents[0]);
  return tensor_view(all);
});
assert(all.size() == 3);
