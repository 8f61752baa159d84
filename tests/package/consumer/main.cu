#include "gpu.hpp"

int main() {
  return works_or_explains<hvcore::nccl_backend<>>() && others_work_or_explain() ? 0 : 1;
}
