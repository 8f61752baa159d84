// This file compiles as it is. Each macro adds one mistake.

#include <complex>
#include <vector>

#include <hvcore/hvcore.hpp>

void use(hvcore::communicator<hvcore::shm_backend>& comm, std::vector<float>& values,
         std::vector<std::complex<float>>& pairs) {
  using hvcore::tensor_view;
  comm.allreduce(tensor_view<const float>(values), tensor_view(values));
  comm.broadcast(tensor_view(pairs));
#if defined(CONST_OUTPUT)
  comm.allreduce(tensor_view<const float>(values));
#elif defined(UNSUPPORTED_TYPE)
  comm.allreduce(tensor_view(pairs));
#elif defined(WRONG_SPACE)
  comm.allreduce(tensor_view<float, hvcore::cuda_space>(values));
#elif defined(DIFFERENT_TYPES)
  comm.allreduce(tensor_view(values), tensor_view<double>());
#elif defined(DROPPED_REQUEST)
  comm.barrier_async();
#endif
}
