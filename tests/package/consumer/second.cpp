#include "second.hpp"

int sum_of_ranks(hvcore::communicator<hvcore::shm_backend>& comm) {
  int value = comm.rank();
  comm.allreduce(hvcore::tensor_view(&value, {}));
  return value;
}
