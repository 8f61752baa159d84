// Puts all GPU tests into one translation unit, so that the kernels are compiled only once.

#include "gpu/failures.cu"
#include "gpu/graphs.cu"
#include "gpu/growth.cu"
#include "gpu/kernels.cu"
#include "gpu/messages.cu"
#include "gpu/nccl.cu"
#include "gpu/recovery.cu"
#include "gpu/streams.cu"
#include "gpu/training.cu"

#if defined(WITH_STAND_IN)
#include "gpu/nccl_with_stand_in.cu"
#include "gpu/traffic.cu"
#include "gpu/with_stand_in.cu"
#endif

#if !defined(CATCH2_VERSION_MAJOR)
int main(int argc, char** argv) {
  return test::runner::run_all({argv + 1, argv + argc});
}
#endif
