// A seeded program of every collective, on the whole group and on subgroups, with joins and
// deliberate mismatches. All ranks draw the same program; each runs it in an order of its own.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <random>
#include <vector>

#include "conformance/model.hpp"

namespace conformance {

/// One call, as every rank knows it.
struct drawn_call {
  enum kind_of : std::uint8_t {
    allreduce,
    grouped,
    reduce,
    reducescatter,
    broadcast,
    allgather,
    alltoall,
    kinds
  };

  std::string name;
  kind_of kind;
  data_set<std::int64_t> data;
  std::size_t rows;
  int root;
  bool mismatched;  ///< The first active rank passes a wider tensor.
};

/// Makes a call on one rank; finish() waits for it and checks it against the model.
template <class Comm>
class running_call {
 public:
  running_call(Comm& comm, drawn_call call, std::vector<int> active)
      : call_(std::move(call)), active_(std::move(active)), rank_(comm.rank()), size_(comm.size()) {
    const std::size_t width = call_.mismatched && rank_ == active_.front() ? 3 : 2;
    values_ = call_.data.input(rank_, {rows_of(rank_), width});
    extra_ = floats().input(rank_, 9);
    start(comm);
  }

  void finish() {
    const bool has_root = call_.kind == drawn_call::broadcast || call_.kind == drawn_call::reduce;
    if ((call_.mismatched && active_.size() > 1) || (has_root && !is_active(call_.root))) {
      expect_error<hvcore::mismatch_error>([&] { wait(); }, {call_.name});
      expect_input_of(rank_, values_.view(), call_.data);
      return;
    }
    wait();
    check();
  }

 private:
  [[nodiscard]] data_set<float> floats() const { return {call_.data.salt, call_.data.op}; }
  [[nodiscard]] bool is_active(int rank) const { return std::ranges::count(active_, rank) != 0; }

  [[nodiscard]] std::size_t split(int from, int to) const {
    return is_active(from) && is_active(to) ? noise(call_.rows, from, to) % (call_.rows + 1) : 0;
  }

  [[nodiscard]] std::size_t rows_before(int from, int end) const {
    std::size_t rows = 0;
    for (int to = 0; to < end; ++to) {
      rows += split(from, to);
    }
    return rows;
  }

  [[nodiscard]] std::size_t rows_of(int rank) const {
    if (call_.kind == drawn_call::alltoall) {
      return rows_before(rank, size_);
    }
    return call_.kind == drawn_call::allgather ? split(rank, rank) : call_.rows;
  }

  void start(Comm& comm) {
    const std::string& name = call_.name;
    const reduce_op op = call_.data.op;
    const tensor_view<std::int64_t> view = values_.view();
    const auto allocate = [this](const shape& extents) {
      return (result_ = tensor<std::int64_t>(extents)).view();
    };
    std::vector<std::size_t> splits(static_cast<std::size_t>(size_));
    std::ranges::generate(splits, [&, to = 0]() mutable { return split(rank_, to++); });
    switch (call_.kind) {
      case drawn_call::allreduce:
        request_ = comm.allreduce_async(view, {.name = name, .op = op});
        break;
      case drawn_call::grouped:
        request_ = comm.grouped_allreduce_async({view, extra_.view()}, {.name = name, .op = op});
        break;
      case drawn_call::reduce:
        request_ = comm.reduce_async(view, {.name = name, .op = op, .root = call_.root});
        break;
      case drawn_call::reducescatter:
        request_ = comm.reducescatter_async(view, allocate, {.name = name, .op = op});
        break;
      case drawn_call::broadcast:
        request_ = comm.broadcast_async(view, {.name = name, .root = call_.root});
        break;
      case drawn_call::allgather:
        request_ = comm.allgather_async(view, allocate, {.name = name});
        break;
      default:
        splits_request_ = comm.alltoall_async(view, allocate, {.name = name, .splits = splits});
    }
    divisor_ = comm.settings().average_over_joined ? size_ : 0;
  }

  void wait() {
    request_.wait();
    if (call_.kind == drawn_call::alltoall) {
      expect_equal(splits_request_.wait().back(), split(size_ - 1, rank_));
    }
  }

  void check() {
    const std::size_t width = values_.extent(1);
    const auto reduced_from = [&](std::size_t first) {
      return
          [this, first](std::size_t i) { return call_.data.reduced(active_, first + i, divisor_); };
    };
    if (call_.kind == drawn_call::reducescatter) {
      const hvcore::row_range own = hvcore::shard_rows(call_.rows, rank_, size_);
      expect_equal(result_.size(), own.count * width);
      expect_elements(result_.view(), reduced_from(own.first * width));
    } else if (call_.kind == drawn_call::allgather) {
      expect_gathered(result_.view(), call_.data, size_, [&](int r) { return rows_of(r) * width; });
    } else if (call_.kind == drawn_call::alltoall) {
      expect_blocks(
          result_.view(), call_.data, size_, [&](int r) { return split(r, rank_) * width; },
          [&](int r) { return rows_before(r, rank_) * width; });
    } else if (call_.kind == drawn_call::broadcast) {
      expect_input_of(call_.root, values_.view(), call_.data);
    } else if (call_.kind == drawn_call::reduce && rank_ != call_.root) {
      expect_input_of(rank_, values_.view(), call_.data);
    } else {
      expect_elements(values_.view(), reduced_from(0));
    }
    if (call_.kind == drawn_call::grouped) {
      expect_elements(extra_.view(),
                      [&](auto i) { return floats().reduced(active_, i, divisor_); });
    }
  }

  drawn_call call_;
  std::vector<int> active_;
  int rank_;
  int size_;
  int divisor_ = 0;
  tensor<std::int64_t> values_;
  tensor<std::int64_t> result_;
  tensor<float> extra_;
  request_of<Comm> request_;
  request_of<Comm, std::vector<std::size_t>> splits_request_;
};

/// A name mostly keeps its meaning, so that the cache is hit, and sometimes does not.
inline drawn_call draw_call(std::size_t slot, std::mt19937_64& program, int size) {
  std::mt19937_64 habit(program() % 4 == 0 ? program() : slot);
  constexpr std::array<std::size_t, 5> row_choices{0, 1, 10, 200, 3000};
  return {.name = numbered("mix ", slot),
          .kind = static_cast<drawn_call::kind_of>(habit() % drawn_call::kinds),
          .data = {program(), elementwise_ops[habit() % elementwise_ops.size()]},
          .rows = row_choices[habit() % row_choices.size()],
          .root = static_cast<int>(habit() % static_cast<unsigned>(size)),
          .mismatched = program() % 12 == 0};
}

/// Ranks run different numbers of steps, and then join.
template <class Comm>
void random_epoch(Comm& comm, std::uint64_t seed) {
  std::mt19937_64 program(seed);
  std::mt19937_64 own_order(noise(seed, static_cast<std::uint64_t>(comm.rank()), 0));
  const auto steps_of = [&](int rank) {
    return 1 + noise(seed, static_cast<std::uint64_t>(rank), 1) % 4;
  };
  for (std::size_t step = 0; step < steps_of(comm.rank()); ++step) {
    std::vector<int> active = everyone(comm.size());
    std::erase_if(active, [&](int rank) { return steps_of(rank) <= step; });
    std::vector<drawn_call> calls(1 + program() % 14);
    for (std::size_t slot = 0; slot < calls.size(); ++slot) {
      calls[slot] = draw_call(slot, program, comm.size());
    }
    std::shuffle(calls.begin(), calls.end(), own_order);
    std::vector<std::unique_ptr<running_call<Comm>>> running;
    running.reserve(calls.size());
    for (const drawn_call& call : calls) {
      running.push_back(std::make_unique<running_call<Comm>>(comm, call, active));
    }
    std::shuffle(running.begin(), running.end(), own_order);
    for (const auto& call : running) {
      call->finish();
    }
  }
  comm.join();
}

template <class Comm>
void random_mix(Comm& comm) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    const auto own = static_cast<std::uint64_t>(comm.rank());
    Comm part = comm.split(static_cast<int>(noise(seed, own, 2) % 3) - 1,
                           static_cast<int>(noise(seed, own, 3)));
    // The subgroup runs a program of its own meanwhile, on another thread.
    auto aside = std::async(std::launch::async, [&] {
      if (part) {
        random_epoch(part, ~seed);
      }
    });
    random_epoch(comm, seed);
    aside.get();
  }
}

}  // namespace conformance
