// Measures what negotiation and the data collectives cost one rank as the number of ranks grows.
// For negotiation, a single thread runs the real negotiator and control exchange of every rank, and
// queues in memory replace the network. The program fails if a rank sends more than its bound.
// usage: simulation [MOST_RANKS]

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <deque>
#include <optional>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <hvcore/detail/control/exchange.hpp>
#include <hvcore/detail/negotiation/negotiator.hpp>

#include "data_traffic.hpp"

namespace {

namespace detail = hvcore::detail;
namespace control = detail::control;

constexpr std::size_t tensors = 1000;

/// The negotiation rounds in one training step. Each rank submits a tenth of its calls in each.
constexpr std::size_t rounds = 10;

struct cost {
  std::size_t messages = 0;
  std::size_t bytes = 0;
  hvcore::seconds work{};
};

/// A control::message_transport that delivers at once, and counts what its rank sends.
class memory_transport {
 public:
  struct queued_message {
    int sender;
    std::vector<std::byte> body;
  };
  using inboxes = std::vector<std::vector<queued_message>>;

  memory_transport(int rank, inboxes& all, cost& spent) : rank_(rank), all_(all), spent_(spent) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(all_.size()); }

  void send(int rank, control::message_kind /*kind*/, hvcore::const_bytes body) {
    all_[rank].push_back({rank_, {body.begin(), body.end()}});
    ++spent_.messages;
    spent_.bytes += body.size();
  }

  std::optional<control::control_message> receive(int rank) {
    const auto found = std::ranges::find(all_[rank_], rank, &queued_message::sender);
    if (found == all_[rank_].end()) {
      return std::nullopt;
    }
    received_ = std::move(found->body);
    all_[rank_].erase(found);
    return control::control_message{control::message_kind::exchange, rank, received_};
  }

  static bool sends_are_complete() { return true; }
  static std::optional<control::control_message> receive_status() { return std::nullopt; }
  bool has_incoming() { return !all_[rank_].empty(); }

 private:
  int rank_;
  inboxes& all_;
  cost& spent_;
  std::vector<std::byte> received_;
};

class simulated_rank {
 public:
  simulated_rank(int rank, memory_transport::inboxes& all)
      : transport_(rank, all, spent_),
        calls_(rank, transport_.size(), hvcore::config().cache_capacity),
        order_(tensors) {
    for (std::size_t index = 0; index < tensors; ++index) {
      order_[index] = {.key = detail::hashes_of(std::to_string(index)).key, .digest = 1};
    }
    std::ranges::shuffle(order_, std::mt19937(rank));
  }

  void start_round(std::size_t round) {
    timed([&] {
      for (auto& call : std::span(order_).subspan(round * tensors / rounds, tensors / rounds)) {
        calls_.submit(call);
      }
      exchange_.start(calls_.compose(0));
    });
  }

  /// Polls the control exchange, and returns whether the round has finished on this rank.
  bool poll() {
    hvcore::exchange_result result;
    timed([&] {
      result = exchange_.poll();
      if (!result.messages.empty()) {
        matched_ += calls_.absorb(result.messages).matches.size();
      }
    });
    return !result.messages.empty();
  }

  cost finish_step() {
    if (std::exchange(matched_, 0) != tensors) {
      throw std::logic_error("not every call was matched");
    }
    return std::exchange(spent_, {});
  }

 private:
  template <class Action>
  void timed(Action action) {
    const auto start = std::chrono::steady_clock::now();
    action();
    spent_.work += std::chrono::steady_clock::now() - start;
  }

  cost spent_;
  memory_transport transport_;
  control::control_channel<memory_transport> channel_{transport_};
  control::exchange<memory_transport> exchange_{channel_};
  detail::negotiator calls_;
  std::vector<detail::proposal> order_;
  std::size_t matched_ = 0;
};

/// Runs one training step. Returns the traffic of the busiest rank, and the mean time of a rank.
cost run_step(std::deque<simulated_rank>& ranks) {
  for (std::size_t round = 0; round < rounds; ++round) {
    std::vector<simulated_rank*> waiting;
    for (simulated_rank& rank : ranks) {
      rank.start_round(round);
      waiting.push_back(&rank);
    }
    while (!waiting.empty()) {
      std::erase_if(waiting, [](simulated_rank* rank) { return rank->poll(); });
    }
  }
  cost total;
  for (simulated_rank& rank : ranks) {
    const cost own = rank.finish_step();
    total.messages = std::max(total.messages, own.messages);
    total.bytes = std::max(total.bytes, own.bytes);
    total.work += own.work / static_cast<double>(ranks.size());
  }
  return total;
}

void simulate(unsigned size) {
  memory_transport::inboxes all(size);
  std::deque<simulated_rank> ranks;
  for (unsigned rank = 0; rank < size; ++rank) {
    ranks.emplace_back(rank, all);
  }
  const std::size_t most_messages = rounds * (std::bit_width(size) + 1);
  std::printf("  %6u", size);
  for (const std::size_t bits_per_tensor : {8 * sizeof(detail::announcement), std::size_t{1}}) {
    const cost step = run_step(ranks);
    std::printf(" %9zu %9.1f %9.0f", step.messages, static_cast<double>(step.bytes) / 1e3,
                step.work.count() * 1e6);
    if (step.bytes > most_messages * (tensors * bits_per_tensor / 8 + 32)) {
      throw std::logic_error("a rank sent more than its bound");
    }
  }
  std::printf("\n");
}

/// Prints one row for a result of `data.size()` bytes. Beyond the direct pattern, short data must
/// take a logarithmic number of messages, and long data no more than a ring's bytes and peers.
void simulate_data(unsigned size, hvcore::mutable_bytes data, bool is_long) {
  using enum benchmark::data_collective;
  std::printf("  %6u", size);
  for (const benchmark::data_collective kind : {allreduce, broadcast, allgather, alltoall}) {
    const benchmark::traffic most = benchmark::busiest_traffic(kind, data, static_cast<int>(size));
    std::printf(" %9zu %9.2f %9zu", most.messages,
                static_cast<double>(most.bytes) / static_cast<double>(data.size()), most.peers);
    bool is_within_bound = most.messages <= std::size_t{3} * std::bit_width(size);
    if (kind == alltoall && data.size() / size > detail::longest_bruck_block) {
      is_within_bound = most.bytes <= data.size();
    } else if (is_long) {
      is_within_bound = most.bytes <= 2 * data.size() && most.peers <= 2;
    }
    if (size > detail::most_direct_members && !is_within_bound) {
      throw std::logic_error("a rank sent more than its bound");
    }
  }
  std::printf("\n");
}

void simulate_data(std::span<const unsigned> sizes) {
  constexpr std::size_t short_size = std::size_t{64} << 10;
  std::vector<std::byte> data(std::size_t{32} << 20);
  for (const std::size_t bytes : {short_size, data.size()}) {
    std::printf("# A simulation: a result of %zu KiB, with one rank on each host\n", bytes >> 10);
    std::printf("# %6s %29s %29s %29s %29s\n# %6s", "", "allreduce", "broadcast", "allgather",
                "alltoall", "ranks");
    for (int column = 0; column < 4; ++column) {
      std::printf(" %9s %9s %9s", "messages", "x result", "peers");
    }
    std::printf("\n");
    for (const unsigned size : sizes) {
      simulate_data(size, std::span(data).first(bytes), bytes != short_size);
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const unsigned long most = argc > 1 ? std::stoul(argv[1]) : 4096;
  std::printf("# A simulation: %zu tensors in %zu rounds, each rank in its own order\n", tensors,
              rounds);
  std::printf("# %6s %29s %29s\n", "", "first step", "later steps");
  std::printf("# %6s %9s %9s %9s %9s %9s %9s\n", "ranks", "messages", "kB", "us", "messages", "kB",
              "us");
  std::vector<unsigned> sizes{8, 24, 64, 256, 1024, 4096};
  std::erase_if(sizes, [&](unsigned size) { return size > most; });
  for (const unsigned size : sizes) {
    simulate(size);
  }
  simulate_data(sizes);
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
