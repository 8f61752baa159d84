#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include <hvcore/backends/gpu/cuda_device.hpp>
#include <hvcore/backends/gpu/hierarchy_link.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// Makes the link of a GPU backend, collectively.
template <class Link, class Host>
concept link_over = requires(Host& host, const link_context& context) {
  { Link::connect(host, context) } -> std::convertible_to<std::unique_ptr<device_link>>;
};

/// A host backend, which negotiates and carries host tensors, with a link for GPU tensors.
template <backend Host, link_over<Host> Link>
class cuda_backend : public Host {
 public:
  /// Local rank r takes visible GPU `r % count`.
  cuda_backend() = default;

  explicit cuda_backend(int device) : device_(device) {}

  explicit cuda_backend(Host host, std::optional<int> device = {})
      : Host(std::move(host)), device_(device) {}

  owned<device> connect_device(const device_context& context) {
    Host& host = *this;
    const auto check_peers = [&] {
      if constexpr (watchful_backend<Host>) {
        host.check_peers();
      }
    };
    const auto make_link = [&](const link_context& link) -> std::unique_ptr<device_link> {
      return Link::connect(host, link);
    };
    return make_device({context, check_peers}, make_link);
  }

  /// As the `Local` of a hierarchical_backend.
  owned<device> connect_device(const hierarchy::device_levels& levels) {
    Host& host = *this;
    const auto make_local = [&](const link_context& link) -> std::unique_ptr<device_link> {
      return Link::connect(host, link);
    };
    const auto make_link = [&](const link_context& link) -> std::unique_ptr<device_link> {
      return std::make_unique<hierarchy_link>(link, levels, make_local);
    };
    return make_device({levels.world, levels.check_peers}, make_link);
  }

  /// A subgroup stays on this GPU.
  cuda_backend split(std::span<const int> members)
    requires splitting_backend<Host>
  {
    return cuda_backend(Host::split(members), device_);
  }

 private:
  owned<device> make_device(host_group group, cuda_device::link_maker make_link) {
    owned<device> made(new cuda_device(std::move(group), device_, make_link));
    device_ = made->ordinal();
    return made;
  }

  std::optional<int> device_;
};

}  // namespace HVCORE_CUDA_NAMESPACE
