// Tests how the control channel names absent ranks. The ranks all run on one thread, with queues
// for a network, and the tests say what time it is.

#include <cstddef>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include <hvcore/detail/control/control_channel.hpp>

#include "support/catch.hpp"

namespace {

namespace control = hvcore::detail::control;

/// A control::message_transport that carries only status messages.
class status_transport {
 public:
  using inboxes = std::vector<std::deque<std::pair<int, std::vector<std::byte>>>>;

  status_transport(int rank, inboxes& all) : rank_(rank), all_(all) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(all_.size()); }

  void send(int rank, control::message_kind /*kind*/, hvcore::const_bytes body) {
    all_[rank].emplace_back(rank_, std::vector(body.begin(), body.end()));
  }

  std::optional<control::control_message> receive_status() {
    if (all_[rank_].empty()) {
      return std::nullopt;
    }
    received_ = std::move(all_[rank_].front());
    all_[rank_].pop_front();
    return control::control_message{control::message_kind::status, received_.first,
                                    received_.second};
  }

  static std::optional<control::control_message> receive(int /*rank*/) { return std::nullopt; }
  static bool sends_are_complete() { return true; }
  static bool has_incoming() { return false; }

 private:
  int rank_;
  inboxes& all_;
  std::pair<int, std::vector<std::byte>> received_;
};

struct probed_rank {
  probed_rank(int rank, status_transport::inboxes& all) : transport(rank, all) {}

  /// Does what every wait of a backend does.
  void wait() {
    channel.check_for_abort();
    channel.answer_probe();
  }

  status_transport transport;
  control::control_channel<status_transport> channel{transport};
};

struct three_probed_ranks {
  status_transport::inboxes inboxes{3};
  probed_rank asker{0, inboxes};
  probed_rank second{1, inboxes};
  probed_rank third{2, inboxes};

  /// Returns what rank 0 reports when this many probe durations have passed.
  std::vector<int> absent_after(double durations) {
    using clock = hvcore::detail::clock;
    const auto elapsed =
        std::chrono::duration_cast<clock::duration>(durations * control::probe_duration);
    return asker.channel.absent_ranks(clock::time_point() + elapsed);
  }
};

}  // namespace

// A call that waited for its probe would name ranks 1 and 2 at once, since neither can answer
// while this thread is inside that call.
TEST_CASE("absent_ranks() starts a probe and returns, and names the silent rank later") {
  three_probed_ranks ranks;
  CHECK(ranks.absent_after(0).empty());
  ranks.second.wait();
  CHECK(ranks.absent_after(0.5).empty());
  CHECK(ranks.absent_after(1) == std::vector{2});
  CHECK(ranks.absent_after(1) == std::vector{2});
  CHECK(ranks.inboxes[2].size() == 2);  // Ranks 0 and 1 have sent one answer each.
}

TEST_CASE("absent_ranks() names a rank that stops after it has answered") {
  three_probed_ranks ranks;
  CHECK(ranks.absent_after(0).empty());
  ranks.second.wait();
  ranks.third.wait();
  CHECK(ranks.absent_after(1).empty());
  ranks.third.wait();
  CHECK(ranks.absent_after(1.5).empty());
  CHECK(ranks.absent_after(2) == std::vector{1});
}

TEST_CASE("absent_ranks() does not use the probe of an earlier operation") {
  three_probed_ranks ranks;
  CHECK(ranks.absent_after(0).empty());
  ranks.asker.channel.finish_operation();
  CHECK(ranks.absent_after(5).empty());
  ranks.third.wait();
  CHECK(ranks.absent_after(6) == std::vector{1});
}

TEST_CASE("a rank that is blocked anyway can wait for the absent ranks") {
  three_probed_ranks ranks;
  CHECK(ranks.asker.channel.wait_for_absent_ranks() == std::vector{1, 2});
}
