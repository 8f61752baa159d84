#include "world.hpp"

void mini::launch(int ranks, const std::function<void(world&, int)>& work) {
  const auto run_rank = [&](hvcore::communicator<hvcore::shm_backend>& comm) {
    world own{comm};
    work(own, comm.rank());
  };
  hvcore::spawn(ranks, run_rank, {.ranks = hvcore::rank_kind::thread});
}
