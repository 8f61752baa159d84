// Tests the fast path of the blocking calls. It is closed where ranks outnumber cores, so on a
// small machine the conformance suite takes it only with few ranks.

#include <array>
#include <cstdint>
#include <future>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <hvcore/detail/backends/shm/region.hpp>

#include "conformance/matching.hpp"
#include "support/ranks.hpp"

struct hvcore::detail::test_access {
  template <class Backend>
  static std::uint64_t fast_path_calls(const communicator<Backend>& comm) {
    return engine_api::fast_path_calls(comm.engine());
  }
};

namespace {

/// Claims that every rank has a core of its own, which opens the fast path.
struct uncrowded_backend : hvcore::shm_backend {
  using shm_backend::shm_backend;

  hvcore::backend_properties connect(const hvcore::backend_context& context) {
    hvcore::backend_properties properties = shm_backend::connect(context);
    properties.crowded = false;
    return properties;
  }
};

/// Completes every round in its first poll, so that timing cannot turn a call off the fast path.
struct blocking_backend : uncrowded_backend {
  using uncrowded_backend::uncrowded_backend;

  hvcore::exchange_result poll_exchange() {
    hvcore::exchange_result result = shm_backend::poll_exchange();
    while (result.messages.empty()) {
      shm_backend::idle(hvcore::seconds(0.01));
      result = shm_backend::poll_exchange();
    }
    return result;
  }

  void broadcast(hvcore::mutable_bytes data, int root) {
    ++transfers;
    shm_backend::broadcast(data, root);
  }

  void alltoall(std::span<const hvcore::const_bytes> sends,
                std::span<const hvcore::mutable_bytes> receives, std::size_t largest) {
    ++transfers;
    shm_backend::alltoall(sends, receives, largest);
  }

  void allreduce(const hvcore::reduction& how, std::span<const hvcore::segment> segments) {
    ++transfers;
    shm_backend::allreduce(how, segments);
  }

  void reducescatter(const hvcore::reduction& how, std::span<const hvcore::const_bytes> shards,
                     std::byte* output) {
    ++transfers;
    shm_backend::reducescatter(how, shards, output);
  }

  int transfers = 0;
};

using hvcore::tensor_view;
using hvcore::detail::collective;

constexpr std::array kinds{collective::allreduce, collective::reduce,    collective::reducescatter,
                           collective::broadcast, collective::allgather, collective::alltoall,
                           collective::barrier};

/// Makes one call of any collective on rows of three floats, and checks its result.
struct checked_call {
  collective kind;
  std::size_t rows;  ///< In an allgather and an alltoall, this is the unit of the ranks' rows.
  int root = 0;
  std::string name{};
  bool is_uneven = false;
  conformance::data_set<float> data{};

  // These may differ between the ranks.
  bool blocks = true;
  bool has_strided_input = false;
  bool has_strided_output = false;

  template <class Comm>
  void make(Comm& comm) const {
    const int rank = comm.rank();
    const std::vector<int> all = conformance::everyone(comm.size());
    std::vector<std::size_t> splits;
    std::size_t sent = 0;
    std::size_t received = 0;
    for (const int peer : all) {
      splits.push_back(rows_from_to(rank, peer));
      sent += splits.back();
      received += rows_from_to(peer, kind == collective::alltoall ? rank : 0);
    }
    const hvcore::row_range shard = hvcore::shard_rows(rows, rank, comm.size());
    std::vector<float> input_memory;
    std::vector<float> output_memory;
    const auto input_of = [&](std::size_t count) {
      const tensor_view<float> made = rows_in(input_memory, count, has_strided_input);
      data.write(rank, made);
      return made;
    };
    const auto output_of = [&](std::size_t count) {
      return rows_in(output_memory, count, has_strided_output);
    };

    if (kind == collective::allreduce) {
      const auto values = input_of(rows);
      blocks ? comm.allreduce(values, {.name = name})
             : comm.allreduce_async(values, {.name = name}).wait();
      conformance::expect_reduced(values, data, all);
    } else if (kind == collective::reduce) {
      const auto values = input_of(rows);
      const hvcore::reduce_options options{.name = name, .root = root};
      blocks ? comm.reduce(values, options) : comm.reduce_async(values, options).wait();
      expect_reduced_on_root(values, rank, all);
    } else if (kind == collective::reducescatter) {
      const auto output = output_of(shard.count);
      blocks ? comm.reducescatter(input_of(rows), output, {.name = name})
             : comm.reducescatter_async(input_of(rows), output, {.name = name}).wait();
      conformance::expect_reduced(output, data, all, 3 * shard.first);
    } else if (kind == collective::broadcast) {
      const auto values = input_of(rows);
      const hvcore::broadcast_options options{.name = name, .root = root};
      blocks ? comm.broadcast(values, options) : comm.broadcast_async(values, options).wait();
      conformance::expect_input_of(root, values, data);
    } else if (kind == collective::allgather) {
      const auto output = output_of(received);
      blocks ? comm.allgather(input_of(splits[0]), output, {.name = name})
             : comm.allgather_async(input_of(splits[0]), output, {.name = name}).wait();
      conformance::expect_gathered(output, data, comm.size(),
                                   [&](int from) { return 3 * rows_from_to(from, 0); });
    } else if (kind == collective::alltoall) {
      const auto output = output_of(received);
      // Splits may leave rows out.
      alltoall(comm, input_of(sent + (is_uneven ? 1 : 0)), output, splits);
      conformance::expect_blocks(
          output, data, comm.size(), [&](int from) { return 3 * rows_from_to(from, rank); },
          [&](int from) { return 3 * rows_before(from, rank); });
    } else {
      blocks ? comm.barrier({.name = name}) : comm.barrier_async({.name = name}).wait();
    }
  }

  template <class Comm>
  void alltoall(Comm& comm, tensor_view<float> input, tensor_view<float> output,
                const std::vector<std::size_t>& splits) const {
    const hvcore::alltoall_options options{
        .name = name, .splits = is_uneven ? splits : std::vector<std::size_t>()};
    static_cast<void>(blocks ? comm.alltoall(input, output, options)
                             : comm.alltoall_async(input, output, options).wait());
  }

  void expect_reduced_on_root(tensor_view<float> values, int rank,
                              const std::vector<int>& all) const {
    rank == root ? conformance::expect_reduced(values, data, all)
                 : conformance::expect_input_of(rank, values, data);
  }

  [[nodiscard]] std::size_t rows_from_to(int from, int to) const {
    return is_uneven ? rows * static_cast<std::size_t>((from + 2 * to + root) % 3) : rows;
  }

  [[nodiscard]] std::size_t rows_before(int from, int to) const {
    std::size_t before = 0;
    for (int lower = 0; lower < to; ++lower) {
      before += rows_from_to(from, lower);
    }
    return before;
  }

  static tensor_view<float> rows_in(std::vector<float>& memory, std::size_t count, bool strided) {
    memory.resize(4 * count);
    return {memory.data(), {count, 3}, {strided ? 4 : 3, 1}};
  }
};

template <class Backend, class Work>
void on_threads_with(int size, Work work) {
  const auto pool = hvcore::detail::shm::mapping_pool::create();
  const auto run_rank = [&](int rank) {
    hvcore::communicator comm(Backend({rank, size, test::own_job()}, pool));
    work(comm);
  };
  std::vector<std::future<void>> ranks(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    ranks[static_cast<std::size_t>(rank)] = std::async(std::launch::async, run_rank, rank);
  }
  for (std::future<void>& rank : ranks) {
    CHECK_NOTHROW(rank.get());
  }
}

}  // namespace

TEST_CASE("the fast path agrees with the general path among more than two ranks") {
  on_threads_with<uncrowded_backend>(
      GENERATE(3, 5), [](auto& comm) { conformance::blocking_and_not_in_step(comm); });
}

TEST_CASE("a lone blocking allreduce takes the fast path, and is counted as any other") {
  const int size = GENERATE(1, 2, 3);
  const std::size_t count = GENERATE(std::size_t{2}, std::size_t{16384});  // Eager, and not.
  on_threads_with<blocking_backend>(size, [&](auto& comm) {
    const auto taken = [&] { return hvcore::detail::test_access::fast_path_calls(comm); };
    const auto reduce = [&](const hvcore::allreduce_options& options, bool blocks = true) {
      std::vector<float> values(count, 1);
      const hvcore::statistics before = comm.stats();
      if (blocks) {
        comm.allreduce(hvcore::tensor_view(values), options);
      } else {
        comm.allreduce_async(hvcore::tensor_view(values), options).wait();
      }
      const hvcore::statistics after = comm.stats();
      test::expect_equal(values.back(), static_cast<float>(size));
      test::expect_equal(after.calls - before.calls, 1);
      test::expect_equal(after.rounds - before.rounds, 1);
      test::expect_equal(after.batches - before.batches, 1);
      test::expect_equal(after.tensors - before.tensors, 1);
      test::expect_equal(after.bytes - before.bytes, count * sizeof(float));
    };
    reduce({});
    test::expect_equal(taken(), 1);
    reduce({.name = "weight"});  // A name must first get into the cache.
    test::expect_equal(taken(), 1);
    reduce({.name = "weight"});
    test::expect_equal(taken(), 2);
    reduce({.compression = hvcore::compression::float16});
    reduce({}, false);
    test::expect_equal(taken(), 2);
  });
}

TEST_CASE("every blocking collective takes the fast path, and a small one needs no transfer") {
  on_threads_with<blocking_backend>(GENERATE(1, 2, 3), [&](auto& comm) {
    for (const collective kind : kinds) {
      for (const std::size_t rows : {4, 5000}) {
        for (const bool is_uneven : {false, true}) {
          const std::uint64_t taken = hvcore::detail::test_access::fast_path_calls(comm);
          const int transfers = comm.backend().transfers;
          checked_call{kind, rows, comm.size() - 1, "", is_uneven}.make(comm);
          test::expect_equal(hvcore::detail::test_access::fast_path_calls(comm), taken + 1);
          if (comm.size() > 1) {
            const bool is_eager = rows == 4 || kind == collective::barrier;
            test::expect_equal(comm.backend().transfers - transfers, is_eager ? 0 : 1);
          }
        }
      }
    }
  });
}

TEST_CASE("ranks agree on every collective whichever path and layout each of them has") {
  on_threads_with<blocking_backend>(GENERATE(2, 3), [&](auto& comm) {
    std::mt19937 common(1);
    std::mt19937 own(static_cast<unsigned>(comm.rank()) + 2);
    // Some of these are eager on only some ranks.
    const std::array<std::size_t, 6> lengths{0, 1, 7, 70, 130, 400};
    for (std::size_t step = 0; step < 1000; ++step) {
      const std::size_t which = common() % kinds.size();
      const checked_call call{.kind = kinds[which],
                              .rows = lengths[common() % lengths.size()],
                              .root = static_cast<int>(common() % 2),
                              .name = common() % 4 == 0 ? conformance::numbered("x", which) : "",
                              .is_uneven = common() % 2 == 0,
                              .data = {step},
                              .blocks = own() % 4 != 0,
                              .has_strided_input = own() % 8 == 0,
                              .has_strided_output = own() % 4 == 0};
      call.make(comm);
    }
  });
}

TEST_CASE("the fast path reports unlike collectives, and lets a rank join") {
  on_threads_with<blocking_backend>(2, [&](auto& comm) {
    for (const collective first : kinds) {
      for (const collective second : kinds) {
        const checked_call call{comm.rank() == 0 ? first : second, 2};
        if (first == second) {
          call.make(comm);
        } else {
          test::expect_error<hvcore::mismatch_error>(
              [&] { call.make(comm); },
              {hvcore::detail::traits_of(first).name, hvcore::detail::traits_of(second).name});
        }
      }
    }
    if (comm.rank() == 0) {
      const std::vector<float> own{1, 2};
      const hvcore::tensor<float> gathered = comm.allgather(tensor_view(own));
      test::expect(std::vector(gathered.begin(), gathered.end()) == own);
      test::expect_equal(comm.reducescatter(tensor_view(own))[0], 1.0F);
    }
    test::expect_equal(comm.join(), 0);
    checked_call{collective::alltoall, 2}.make(comm);
  });
}
