const std::vector<std::int64_t> indices{7, comm.rank()};
const std::vector<float> rows{1, 1, 2, 2};
sparse_rows sum = comm.sparse_allreduce(tensor_view(indices), tensor_view(rows.data(), {2, 2}));
assert(sum.indices.size() == 4 && sum.indices[3] == 7 && sum.rows[6] == 3);
