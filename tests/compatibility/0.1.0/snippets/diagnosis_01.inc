comm.barrier();
const statistics seen = comm.stats();
const auto straggler = std::ranges::max_element(seen.waited_for) - seen.waited_for.begin();
assert(straggler < comm.size());
