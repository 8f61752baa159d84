// The collectives between hosts, with more hosts than the other tests have. Ranks are threads.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <future>
#include <span>
#include <string_view>
#include <vector>

#include <hvcore/detail/backends/hierarchical/flat_ops.hpp>
#include <hvcore/detail/backends/hierarchical/host_order_reducer.hpp>
#include <hvcore/detail/backends/hierarchical/two_level_ops.hpp>

#include "conformance/model.hpp"
#include "support/catch.hpp"
#include "support/memory_network.hpp"

namespace network_algorithms {
namespace {

namespace detail = hvcore::detail;
namespace hierarchical = detail::hierarchical;
using bytes = std::vector<std::byte>;

/// The fewest bytes that go around a ring of fewer than 256 members.
constexpr std::size_t ring_size = std::size_t{2} << 20;

constexpr std::size_t message_size = hvcore::backend_properties{}.message_size;

/// Has a letter for each rank, which names its host.
using layout = std::string_view;

detail::host_layout hosts_in(layout letters, std::size_t rank = 0) {
  return {static_cast<int>(rank), std::vector<int>(letters.begin(), letters.end())};
}

struct rank_ops {
  std::size_t rank;
  detail::collective_ops& ops;
  std::function<void(const hvcore::reduction&, std::span<const hvcore::segment>)> quantised;
};

/// What all ranks together have sent on the network.
struct traffic {
  std::size_t messages;
  std::size_t bytes;
  std::size_t connections;  ///< The pairs of a sender and a receiver.
};

/// Runs `body` on every rank. The backend is flat if each rank has its own host.
traffic run_on(layout letters, const std::function<void(const rank_ops&)>& body,
               const hvcore::config& settings = {}) {
  const detail::host_layout all = hosts_in(letters);
  test::memory_network between(letters.size());
  std::deque<test::memory_network> within;
  for (std::size_t host = 0; host < all.host_count(); ++host) {
    within.emplace_back(all.ranks_on(host).size());
  }
  const auto run_rank = [&](std::size_t rank) {
    const detail::host_layout hosts = hosts_in(letters, rank);
    test::memory_links cross(between, rank);
    if (hosts.host_count() == hosts.size()) {
      hierarchical::flat_ops ops(cross, settings, message_size);
      return body({rank, ops, [&](auto& how, auto parts) { ops.allreduce_quantised(how, parts); }});
    }
    test::memory_links local(within[hosts.host()], hosts.local_rank());
    detail::host_workspace work;
    hierarchical::two_level_ops ops(local, cross, work, hosts, settings, message_size);
    body({rank, ops,
          [&](auto& how, auto parts) { ops.allreduce_with(detail::int8::kernels, how, parts); }});
  };
  std::vector<std::future<void>> threads;
  threads.reserve(letters.size());
  for (std::size_t rank = 0; rank < letters.size(); ++rank) {
    threads.push_back(std::async(std::launch::async, run_rank, rank));
  }
  for (std::future<void>& each : threads) {
    REQUIRE_NOTHROW(each.get());
  }
  REQUIRE(std::ranges::count(between.largest, between.largest[0]) == std::ssize(letters));
  REQUIRE(std::ranges::all_of(between.queues, [](const auto& queue) { return queue.empty(); }));
  return {between.messages, between.bytes, between.connections.size()};
}

template <class T>
hvcore::reduction reduction_of(const hvcore::reduce_rule& rule) {
  return {hvcore::element_of<T>, rule, detail::kernels_for<T>()->reduce};
}

/// Returns `count` elements whose magnitudes differ widely, so that the order of a sum shows in its
/// bits. They repeat with a prime period, because the tests are not optimized.
template <class T>
bytes input_of(std::size_t rank, std::size_t count) {
  std::vector<T> period;
  for (std::size_t index = 0; index < std::min<std::size_t>(count, 1009); ++index) {
    const std::uint64_t bits = conformance::noise(1, rank, index);
    period.push_back(static_cast<T>(
        std::ldexp(static_cast<float>(bits % 2001) / 7 - 142, static_cast<int>(bits % 23))));
  }
  const hvcore::const_bytes pattern = detail::bytes_of(period.data(), period.size());
  bytes all(count * sizeof(T));
  for (std::size_t first = 0; first < all.size(); first += pattern.size()) {
    std::memcpy(&all[first], pattern.data(), std::min(pattern.size(), all.size() - first));
  }
  return all;
}

bool are_equal(hvcore::const_bytes a, hvcore::const_bytes b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

/// Cuts `data` into segments that are reduced in place. The second has most of the elements.
std::vector<hvcore::segment> segments_in(bytes& data, std::size_t element_size) {
  const std::size_t count = data.size() / element_size;
  std::vector<hvcore::segment> segments;
  std::size_t first = 0;
  for (const std::size_t last : {count / 50, count - count / 9, count - count / 40, count}) {
    if (last > first) {
      segments.push_back({&data[first * element_size], &data[first * element_size], last - first});
    }
    first = last;
  }
  return segments;
}

void reduce_eagerly(layout letters, const hvcore::reduction& how,
                    std::span<const std::byte* const> payloads, hvcore::mutable_bytes output) {
  const detail::host_layout hosts = hosts_in(letters);
  detail::host_workspace work;
  hierarchical::host_order_reducer(work, hosts)
      .reduce(how, payloads, output.data(), output.size() / how.element.size);
}

/// Reducescatter and allreduce must give the bits that one rank computes from all inputs as eager
/// payloads.
template <class T>
void check_reductions(layout letters, const hvcore::reduce_rule& rule, std::size_t count,
                      const hvcore::config& settings = {}) {
  CAPTURE(letters, count, sizeof(T));
  const hvcore::reduction how = reduction_of<T>(rule);
  std::vector<bytes> data;
  std::vector<const std::byte*> payloads;
  payloads.reserve(letters.size());
  for (std::size_t rank = 0; rank < letters.size(); ++rank) {
    payloads.push_back(data.emplace_back(input_of<T>(rank, count)).data());
  }
  bytes wanted(count * sizeof(T));
  reduce_eagerly(letters, how, payloads, wanted);
  const auto body = [&](const rank_ops& own) {
    std::vector<hvcore::const_bytes> shards;
    shards.reserve(letters.size());
    const std::size_t size = detail::divide_up(count, letters.size()) * sizeof(T);
    for (std::size_t rank = 0; rank < letters.size(); ++rank) {
      shards.push_back(detail::window(hvcore::const_bytes(data[own.rank]), rank * size, size));
    }
    bytes shard(shards[own.rank].size());
    own.ops.reducescatter(how, shards, shard.data());
    test::expect(
        are_equal(shard, detail::window(hvcore::const_bytes(wanted), own.rank * size, size)));

    own.ops.allreduce(how, segments_in(data[own.rank], sizeof(T)));
    test::expect(are_equal(data[own.rank], wanted));
  };
  run_on(letters, body, settings);
}

}  // namespace

TEST_CASE("eager payloads are summed within each host, and then in the order of the hosts") {
  const std::array<float, 4> values{0x1p24F, 1, -0x1p24F, 1};
  std::vector<const std::byte*> payloads;
  payloads.reserve(values.size());
  for (const float& each : values) {
    payloads.push_back(detail::bytes_of(each).data());
  }
  const auto sum_on = [&](layout letters) {
    float sum = 0;
    reduce_eagerly(letters, reduction_of<float>({}), payloads,
                   std::as_writable_bytes(std::span(&sum, 1)));
    return sum;
  };
  CHECK(sum_on("abcd") == 1);
  CHECK(sum_on("abab") == 2);
  CHECK(sum_on("abba") == 1);
  CHECK(sum_on("abca") == 0);
}

TEST_CASE("every reduction between hosts gives the bits of an eager one") {
  const layout letters =
      GENERATE("ab", "abc", "abab", "abacb", "abcdefghi", "abcdefghijklmnop", "aabcdefghijab");
  const hvcore::reduce_rule rule{
      .divisor = static_cast<int>(letters.size()), .prescale = 0.3, .postscale = 1.7};
  for (const std::size_t count : {1, 7, 1000, 20'011}) {
    check_reductions<float>(letters, rule, count, {.chunk_size = count == 1000 ? 1024U : 0U});
    check_reductions<hvcore::bfloat16>(letters, rule, count);
    check_reductions<std::int32_t>(letters, {.divisor = rule.divisor}, count);
  }
}

TEST_CASE("an allreduce around a ring gives the bits of an eager one") {
  const hvcore::reduce_rule rule{.divisor = 9, .prescale = 0.3, .postscale = 1.7};
  check_reductions<float>("abcdefghi", rule, ring_size / 4 + 77);
  check_reductions<hvcore::bfloat16>("abcdefghia", rule, ring_size / 2 + 77);
  check_reductions<double>("abcdefghiabcdefghi", {}, ring_size / 4 + 77);
}

TEST_CASE("a short reducescatter among many hosts does not send to each of them") {
  const layout letters = GENERATE("abcdefghijklmnop", "abcdefghijklmnopponmlkjihgfedcba");
  const traffic sent = run_on(letters, [&](const rank_ops& own) {
    const bytes input = input_of<float>(own.rank, 100);
    const std::vector<hvcore::const_bytes> shards(letters.size(), input);
    bytes output(input.size());
    own.ops.reducescatter(reduction_of<float>({}), shards, output.data());
  });
  CHECK(sent.messages <= letters.size() * 3 * 4);  // Sixteen hosts take four doublings.
}

TEST_CASE("a reducescatter of a half type leaves each host as one array of floats") {
  const layout letters = "aaaabbbb";
  const bytes shard = input_of<hvcore::bfloat16>(0, 100);
  const traffic sent = run_on(letters, [&](const rank_ops& own) {
    const std::vector<hvcore::const_bytes> shards(letters.size(), shard);
    bytes output(shard.size());
    own.ops.reducescatter(reduction_of<hvcore::bfloat16>({}), shards, output.data());
  });
  CHECK(sent.bytes == letters.size() * 100 * sizeof(float));
}

TEST_CASE("an alltoall among many hosts takes logarithmic steps if its blocks are short") {
  const layout letters = GENERATE("abcdefghi", "abcdefghijklmnop", "aabcdefghijab");
  const std::size_t ranks = letters.size();
  const std::size_t largest = GENERATE(1, 13, 1024, 1025);
  CAPTURE(letters, largest);
  const auto block = [&](std::size_t from, std::size_t to) {
    bytes values = input_of<float>(from * ranks + to, largest);
    values.resize(largest * ((from + 2 * to) % 5) / 4);
    return values;
  };
  const traffic sent = run_on(letters, [&](const rank_ops& own) {
    std::vector<bytes> outgoing(ranks);
    std::vector<bytes> incoming(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      outgoing[rank] = block(own.rank, rank);
      incoming[rank].resize(block(rank, own.rank).size());
    }
    own.ops.alltoall(std::vector<hvcore::const_bytes>(outgoing.begin(), outgoing.end()),
                     std::vector<hvcore::mutable_bytes>(incoming.begin(), incoming.end()), largest);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      test::expect(are_equal(incoming[rank], block(rank, own.rank)));
    }
  });
  CHECK((sent.messages == 4 * ranks) == (largest <= 1024));  // 9 to 16 ranks take four doublings.
}

TEST_CASE("an allgather among many unequal hosts keeps to the rails") {
  const layout letters = "abcdefghijklmnopabcdefghijklmnoa";
  const std::size_t hosts = 16;
  const bool is_long = GENERATE(false, true);
  const std::size_t block = is_long ? 3 * ring_size / letters.size() : 8;
  std::vector<std::size_t> offsets(letters.size() + 1);
  for (std::size_t rank = 0; rank < offsets.size(); ++rank) {
    offsets[rank] = rank * block;
  }
  const traffic sent = run_on(letters, [&](const rank_ops& own) {
    bytes all(offsets.back());
    own.ops.allgather({&all[offsets[own.rank]], block}, all.data(), offsets);
  });
  CHECK(sent.bytes == (hosts - 1) * offsets.back());
  CHECK(sent.connections == hosts * (is_long ? 1 : 4));
}

TEST_CASE("broadcast and allgather reach every host by every pattern") {
  const layout letters = GENERATE("abcdefghi", "abcdefghijklmnop", "abcdefghiihgfedcba",
                                  "abcdefghija", "abcdefghiabcdefghicccb");
  const std::size_t ranks = letters.size();
  const std::size_t most = hosts_in(letters).most_on_a_host();
  for (const std::size_t count : {std::size_t{3}, std::size_t{20'011}, most * ring_size / 4 + 5}) {
    CAPTURE(letters, count);
    const bytes wanted = input_of<float>(0, count);
    std::vector<std::size_t> offsets;
    for (std::size_t rank = 0; rank <= ranks; ++rank) {
      offsets.push_back(wanted.size() * rank * rank / (ranks * ranks));
    }
    run_on(letters, [&](const rank_ops& own) {
      bytes data(wanted.size());
      own.ops.allgather({wanted.data() + offsets[own.rank], wanted.data() + offsets[own.rank + 1]},
                        data.data(), offsets);
      test::expect(are_equal(data, wanted));
      const std::size_t root = count % ranks;
      if (own.rank != root) {
        std::memset(data.data(), 0, data.size());
      }
      own.ops.broadcast(data, static_cast<int>(root));
      test::expect(are_equal(data, wanted));
    });
  }
}

TEST_CASE("a quantised sum has the same bits on every rank, whatever it is fused with") {
  const layout letters = GENERATE("ab", "abab", "abcab", "abcdefghi");
  const hvcore::reduction how = reduction_of<float>({.divisor = 3, .prescale = 0.3});
  // With nine hosts, the fused sum is direct and the separate ones are logarithmic.
  const std::size_t count = letters.size() == 9 ? ring_size / 4 : 20'011;
  std::vector<bytes> results(letters.size());
  const auto body = [&](const rank_ops& own) {
    bytes& fused = results[own.rank] = input_of<float>(own.rank, count);
    bytes separate = fused;
    own.quantised(how, segments_in(fused, sizeof(float)));
    for (const hvcore::segment& each : segments_in(separate, sizeof(float))) {
      own.quantised(how, {&each, 1});
    }
    test::expect(are_equal(fused, separate));
  };
  run_on(letters, body, {.chunk_size = 20'000});
  CHECK(
      std::ranges::all_of(results, [&](const bytes& each) { return are_equal(each, results[0]); }));
}

}  // namespace network_algorithms
