#include <stdexcept>
#include <vector>

#include <hvcore/training.hpp>

#include "world.hpp"

float mini::fit(world& ranks, float target, std::size_t width) {
  // A communicator made in this library must find the ranks that libmini_runtime has started.
  if (hvcore::communicator<hvcore::shm_backend>().size() != ranks.comm.size()) {
    throw std::logic_error("the libraries do not see the same ranks");
  }

  std::vector<float> point(width);
  hvcore::gradient_reducer reducer(ranks.comm, {{"point", hvcore::tensor_view(point)}});
  const hvcore::tensor_view<float> gradient = reducer.gradient(0).view<float>();
  for (int step = 0; step < 50; ++step) {
    for (std::size_t i = 0; i < width; ++i) {
      gradient[i] = point[i] - target;
    }
    reducer.mark_ready(0);
    reducer.finish();
    for (std::size_t i = 0; i < width; ++i) {
      point[i] -= gradient[i] / 2;
    }
  }
  return point.back();
}
