communicator<shm_backend> all;
if (all.rank() == 0) {
  return;  // As good as lost.
}
try {
  all.barrier();
} catch (const peer_error&) {
  all = all.shrink();
}
assert(all.size() == 2 && all.parent_ranks()[0] == 1);
