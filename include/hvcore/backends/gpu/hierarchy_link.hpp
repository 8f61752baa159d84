#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include <hvcore/backends/gpu/staged_link.hpp>
#include <hvcore/backends/hierarchy/device_levels.hpp>
#include <hvcore/backends/hierarchy/link.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// GPUs on many hosts: a link inside each host, and pinned staging between them.
class hierarchy_link final : public device_link {
 public:
  /// `make_local(link_context)` makes the link inside this host.
  template <class MakeLocal>
  hierarchy_link(const link_context& context, const hierarchy::device_levels& levels,
                 MakeLocal make_local)
      : device_link(context),
        inside_(levels.inside, levels.check_peers),
        between_({levels.world.backend, levels.world.host_properties, levels.cross},
                 levels.check_peers),
        local_(make_local(on(inside_))),
        cross_(on(between_), least_piece),
        both_(*local_, cross_, context.queue, levels.hosts, group().settings()) {}

  [[nodiscard]] std::size_t transfer_size() const override {
    return hierarchy::link::transfer_size(group().settings());
  }

  void alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives,
                std::size_t largest) override {
    both_.alltoall(sends, receives, largest);
  }

  void broadcast(mutable_bytes data, int root) override { both_.broadcast(data, root); }

  void allgather(const_bytes input, std::byte* output,
                 std::span<const std::size_t> offsets) override {
    both_.allgather(input, output, offsets);
  }

  [[nodiscard]] bool reduces_segments() const override { return true; }

  /// Its copies depend on the engine's before, and the engine's after on them, so each lot is
  /// launched apart.
  void allreduce(const reduction& how, std::span<const segment> segments) override {
    context().queue.stream();
    both_.allreduce(how, segments);
    context().queue.stream();
  }

  void reducescatter(const reduction& how, std::span<const const_bytes> shards,
                     std::byte* output) override {
    both_.reducescatter(how, shards, output);
  }

  void check_health() override { local_->check_health(); }
  [[nodiscard]] bool spreads_cancellation() const override {
    return local_->spreads_cancellation();
  }
  void close(bool drained) noexcept override { local_->close(drained); }

 private:
  /// A rank deals with few of the others at a time, so pieces must not shrink with their number.
  static constexpr std::size_t least_piece = 64 << 10;

  [[nodiscard]] link_context on(const host_group& ranks) const {
    return {ranks, context().queue, context().device, context().idle_stream};
  }

  host_group inside_;
  host_group between_;
  std::unique_ptr<device_link> local_;
  staged_link cross_;
  hierarchy::link both_;
};

}  // namespace HVCORE_CUDA_NAMESPACE
