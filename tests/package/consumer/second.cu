#include "gpu.hpp"

bool others_work_or_explain() {
  return works_or_explains<hvcore::cuda_ipc_backend>() &&
         works_or_explains<hvcore::cuda_staged_backend<hvcore::shm_backend>>();
}
