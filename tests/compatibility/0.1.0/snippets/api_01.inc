communicator<shm_backend> other({.timeout = std::chrono::minutes(5)});
assert(other.rank() == comm.rank() && other.size() == comm.size());
