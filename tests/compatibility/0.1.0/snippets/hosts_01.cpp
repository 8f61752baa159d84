#include <hvcore/backends/any.hpp>
#include <hvcore/backends/gloo.hpp>
#include <hvcore/backends/hierarchical.hpp>

void train(int rank, int size) {
  // Whatever suits the launch.
  hvcore::communicator<hvcore::any_backend> comm;

  // Or say it all yourself.
  hvcore::gloo_backend between({.rank = rank, .size = size, .job = "run7", .address = "n1:29600"});
  using hierarchy = hvcore::hierarchical_backend<hvcore::shm_backend, hvcore::gloo_backend>;
  hvcore::communicator other{hierarchy(std::move(between))};
}
