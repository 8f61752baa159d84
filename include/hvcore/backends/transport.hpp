#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/platform/memory.hpp>
#include <hvcore/spaces/device.hpp>

namespace hvcore::detail {

/// A backend as the engine sees it: without its type. <hvcore/backend.hpp> has the contracts.
class transport : public data_link {
 public:
  virtual backend_properties connect(const backend_context& context) = 0;
  virtual void start_exchange(const_bytes message) = 0;
  virtual exchange_result poll_exchange() = 0;
  virtual bool exchange_requested() = 0;
  virtual void idle(seconds limit) = 0;
  virtual void interrupt() = 0;
  virtual std::vector<int> absent_ranks() = 0;
  virtual void leave(const failure* notice) = 0;
  virtual void set_chunk_size(std::size_t size) = 0;

  /// After the ranks have compared their settings. Null for a backend without one.
  virtual owned<device> connect_device(const device_context& context) = 0;
};

template <backend Backend>
class transport_for final : public transport {
 public:
  explicit transport_for(Backend wrapped) : backend_(std::move(wrapped)) {}

  Backend& wrapped() { return backend_; }

  backend_properties connect(const backend_context& context) override {
    const backend_properties properties = backend_.connect(context);
    set_place(properties.place);
    return properties;
  }

  void start_exchange(const_bytes message) override { backend_.start_exchange(message); }
  exchange_result poll_exchange() override { return backend_.poll_exchange(); }
  bool exchange_requested() override { return backend_.exchange_requested(); }
  void idle(seconds limit) override { backend_.idle(limit); }
  void interrupt() override { backend_.interrupt(); }
  std::vector<int> absent_ranks() override { return backend_.absent_ranks(); }
  void leave(const failure* notice) override { backend_.leave(notice); }

  void set_chunk_size([[maybe_unused]] std::size_t size) override {
    if constexpr (tunable_backend<Backend>) {
      backend_.set_chunk_size(size);
    }
  }

  owned<device> connect_device([[maybe_unused]] const device_context& context) override {
    if constexpr (device_backend<Backend>) {
      return backend_.connect_device(context);
    } else {
      return {};
    }
  }

  void broadcast(mutable_bytes data, int root) override {
    if constexpr (broadcasting_backend<Backend>) {
      backend_.broadcast(data, root);
    } else {
      broadcast_by_alltoall(data, root);
    }
  }

  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    if constexpr (gathering_backend<Backend>) {
      backend_.allgather(input, output, offsets);
    } else {
      allgather_by_alltoall(input, output, offsets);
    }
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
    backend_.alltoall(sends, receives, largest);
  }

  void start_alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                      [[maybe_unused]] std::size_t largest) override {
    if constexpr (overlapping_backend<Backend>) {
      backend_.start_alltoall(sends, receives);
    } else {
      alltoall(sends, receives, largest);
    }
  }

  void finish_alltoall() override {
    if constexpr (overlapping_backend<Backend>) {
      backend_.finish_alltoall();
    }
  }

  [[nodiscard]] bool reduces_segments() const override {
    // A backend that is chosen at run time knows only then.
    if constexpr (requires { backend_.reduces_segments(); }) {
      return backend_.reduces_segments();
    } else {
      return segment_reducing_backend<Backend>;
    }
  }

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
      check_fits_in_memory(static_cast<std::size_t>(place().local_size), size);
      const std::shared_ptr<mapping> pages(new mapping(size + 1, MAP_PRIVATE | MAP_ANONYMOUS));
      return {.memory = {pages, pages->data()}};
    }
  }

 private:
  Backend backend_;
};

}  // namespace hvcore::detail
