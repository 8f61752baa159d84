#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/platform/memory.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// A backend as the engine sees it: without its type, and with the data movement it lacks filled
/// in. <hvcore/backend.hpp> has the contracts.
class transport {
 public:
  transport() = default;
  transport(const transport&) = delete;
  transport& operator=(const transport&) = delete;
  virtual ~transport() = default;

  virtual backend_properties connect(const backend_context& context) = 0;
  virtual void start_exchange(const_bytes message) = 0;
  virtual exchange_result poll_exchange() = 0;
  virtual bool exchange_requested() = 0;
  virtual void idle(seconds limit) = 0;
  virtual void interrupt() = 0;
  virtual std::vector<int> absent_ranks() = 0;
  virtual void leave(const failure* notice) = 0;

  virtual void broadcast(mutable_bytes data, int root) = 0;
  virtual void allgather(const_bytes input, std::byte* output,
                         std::span<const std::size_t> offsets) = 0;
  virtual void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                        std::size_t largest) = 0;

  /// Call the reductions only where the query before them says yes.
  [[nodiscard]] virtual bool reduces_segments() const = 0;
  virtual void allreduce(const reduction& how, std::span<const segment> segments) = 0;
  virtual void reducescatter(const reduction& how, std::span<const const_bytes> shards,
                             std::byte* output) = 0;
  virtual bool reduces_array(element_type type, reduce_op op) = 0;
  virtual void reduce_array(const std::byte* input, std::byte* output, std::size_t count,
                            element_type type, reduce_op op, int root) = 0;
};

template <backend Backend>
class transport_for final : public transport {
 public:
  explicit transport_for(Backend wrapped) : backend_(std::move(wrapped)) {}

  Backend& wrapped() { return backend_; }

  backend_properties connect(const backend_context& context) override {
    const backend_properties properties = backend_.connect(context);
    place_ = properties.place;
    return properties;
  }

  void start_exchange(const_bytes message) override { backend_.start_exchange(message); }
  exchange_result poll_exchange() override { return backend_.poll_exchange(); }
  bool exchange_requested() override { return backend_.exchange_requested(); }
  void idle(seconds limit) override { backend_.idle(limit); }
  void interrupt() override { backend_.interrupt(); }
  std::vector<int> absent_ranks() override { return backend_.absent_ranks(); }
  void leave(const failure* notice) override { backend_.leave(notice); }

  void broadcast(mutable_bytes data, int root) override {
    if constexpr (broadcasting_backend<Backend>) {
      backend_.broadcast(data, root);
    } else {
      sends_.assign(ranks(), place_.rank == root ? data : mutable_bytes());
      receives_.assign(ranks(), {});
      receives_[static_cast<std::size_t>(root)] = data;
      backend_.alltoall(sends_, receives_, data.size());
    }
  }

  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    if constexpr (gathering_backend<Backend>) {
      backend_.allgather(input, output, offsets);
    } else {
      sends_.assign(ranks(), input);
      receives_.clear();
      std::size_t largest = 0;
      for (std::size_t rank = 0; rank < ranks(); ++rank) {
        receives_.push_back({output + offsets[rank], offsets[rank + 1] - offsets[rank]});
        largest = std::max(largest, receives_.back().size());
      }

      backend_.alltoall(sends_, receives_, largest);
    }
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
    backend_.alltoall(sends, receives, largest);
  }

  [[nodiscard]] bool reduces_segments() const override { return segment_reducing_backend<Backend>; }

  void allreduce(const reduction& how, std::span<const segment> segments) override {
    if constexpr (segment_reducing_backend<Backend>) {
      backend_.allreduce(how, segments);
    }
  }

  void reducescatter(const reduction& how, std::span<const const_bytes> shards,
                     std::byte* output) override {
    if constexpr (segment_reducing_backend<Backend>) {
      backend_.reducescatter(how, shards, output);
    }
  }

  bool reduces_array(element_type type, reduce_op op) override {
    if constexpr (array_reducing_backend<Backend>) {
      return backend_.can_reduce(type, op);
    }
    return false;
  }

  void reduce_array(const std::byte* input, std::byte* output, std::size_t count, element_type type,
                    reduce_op op, int root) override {
    if constexpr (array_reducing_backend<Backend>) {
      backend_.reduce_array(input, output, count, type, op, root);
    }
  }

  /// Private memory, for a backend that has nothing better.
  [[gnu::cold]] shared_block allocate(std::size_t size) {
    if constexpr (allocating_backend<Backend>) {
      return backend_.allocate(size);
    } else {
      check_fits_in_memory(static_cast<std::size_t>(place_.local_size), size);
      const std::shared_ptr<mapping> pages(new mapping(size + 1, MAP_PRIVATE | MAP_ANONYMOUS));
      return {.memory = {pages, pages->data()}};
    }
  }

 private:
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(place_.size); }

  Backend backend_;
  topology place_;
  lean_vector<const_bytes> sends_;
  lean_vector<mutable_bytes> receives_;
};

}  // namespace hvcore::detail
