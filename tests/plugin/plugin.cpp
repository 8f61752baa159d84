// A plugin that uses its host's communicator, with its own hidden copy of hvcore.

#include <hvcore/hvcore.hpp>

extern "C" [[gnu::visibility("default")]] void use(hvcore::communicator<hvcore::shm_backend>& comm,
                                                   bool is_async) {
  if (is_async) {
    comm.barrier_async().wait();
  } else {
    static_cast<void>(comm.make_fusion_buffer(4096));
  }
}
