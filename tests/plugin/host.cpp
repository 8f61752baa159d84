// Lends a communicator to a plugin, unloads the plugin, and goes on with the communicator.
// usage: plugin_host PLUGIN

#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <thread>

#include <hvcore/hvcore.hpp>

#include "support/expect.hpp"

using communicator = hvcore::communicator<hvcore::shm_backend>;

int main(int argc, char** argv) try {
  test::expect(argc == 2);
  // If the plugin could not be unloaded at all, the rest would prove nothing.
  test::expect(::dlclose(::dlopen(argv[1], RTLD_NOW)) == 0);
  test::expect(::dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD) == nullptr);

  for (const bool is_async : {false, true}) {
    hvcore::spawn(2, [&](communicator& comm) {
      void* const plugin = ::dlopen(argv[1], RTLD_NOW);
      reinterpret_cast<void (*)(communicator&, bool)>(::dlsym(plugin, "use"))(comm, is_async);
      test::expect(::dlclose(plugin) == 0);

      static_cast<void>(comm.make_fusion_buffer(4096));
      hvcore::request pending = comm.barrier_async();
      while (!pending.test()) {  // Only the progress thread can finish it.
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
  }
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
