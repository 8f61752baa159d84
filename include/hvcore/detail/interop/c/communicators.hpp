// The communicator of the C interface, which hides the type of its backend.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/backends/any/backend_kind.hpp>
#include <hvcore/detail/interop/binding_access.hpp>
#include <hvcore/detail/interop/c/requests.hpp>

/// Has a virtual function for each operation that depends on the backend's type. All others go
/// straight to the engine, so they are compiled once.
struct hvcore_communicator {
  using owner = std::unique_ptr<hvcore_communicator>;

  hvcore_communicator(std::shared_ptr<hvcore::detail::engine> connected, hvcore::backend_kind kind)
      : engine(std::move(connected)), backend(kind) {}

  hvcore_communicator(const hvcore_communicator&) = delete;
  hvcore_communicator& operator=(const hvcore_communicator&) = delete;
  virtual ~hvcore_communicator() = default;

  virtual owner split(int color, int key, const hvcore::call_options& options) = 0;
  virtual owner subgroup(std::vector<int> ranks, const hvcore::call_options& options) = 0;
  virtual owner shrink(const hvcore::shrink_options& options) = 0;
  [[nodiscard]] virtual bool can_shrink() const = 0;
  virtual hvcore::fusion_buffer<> make_fusion_buffer(std::size_t size,
                                                     const hvcore::call_options& options) = 0;

  [[nodiscard]] const hvcore::detail::group_info& group() const {
    return hvcore::detail::engine_api::group(*engine);
  }

  const std::shared_ptr<hvcore::detail::engine> engine;
  const hvcore::backend_kind backend;
  const std::shared_ptr<hvcore::detail::c::request_pool> requests =
      std::make_shared<hvcore::detail::c::request_pool>();
};

namespace hvcore::detail {

namespace c {

/// Returns null for an empty communicator.
template <class Backend>
hvcore_communicator::owner wrap(communicator<Backend> comm, backend_kind kind);

template <class Backend>
class communicator_on final : public hvcore_communicator {
 public:
  communicator_on(communicator<Backend> comm, backend_kind kind)
      : hvcore_communicator(binding_access::engine_of(comm), kind), comm_(std::move(comm)) {}

  owner split(int color, int key, const call_options& options) override {
    return wrap(comm_.split(color, key, options), backend);
  }

  owner subgroup(std::vector<int> ranks, const call_options& options) override {
    return wrap(comm_.subgroup(std::move(ranks), options), backend);
  }

  owner shrink([[maybe_unused]] const shrink_options& options) override {
    if constexpr (shrinking_backend<Backend>) {
      return wrap(comm_.shrink(options), backend);
    } else {
      raise<usage_error>({"the backend ", to_string(backend), " cannot shrink"});
    }
  }

  [[nodiscard]] bool can_shrink() const override { return comm_.can_shrink(); }

  fusion_buffer<> make_fusion_buffer(std::size_t size, const call_options& options) override {
    return comm_.make_fusion_buffer(size, options);
  }

 private:
  communicator<Backend> comm_;
};

template <class Backend>
hvcore_communicator::owner wrap(communicator<Backend> comm, backend_kind kind) {
  if (!comm) {
    return nullptr;
  }
  // NOLINTNEXTLINE(*-make-unique): that compiles slowly.
  return hvcore_communicator::owner(new communicator_on<Backend>(std::move(comm), kind));
}

/// Runs `read`, which checks and converts the arguments of a call. If that fails, the other ranks
/// hear of it, as they do when the engine's own checks refuse a call.
inline void read_or_refuse(const hvcore_communicator* comm, collective kind, std::string_view name,
                           function_ref<void()> read) {
  engine& self = *required(comm, "the communicator").engine;
  try {
    read();
  } catch (const usage_error& reason) {
    if (traits_of(kind).is_message || kind == collective::join) {  // The ranks do not count these.
      raise<usage_error>({traits_of(kind).name, ": ", reason.what()});
    }
    engine_api::run(self,
                    {.header = {.kind = kind}, .name = name, .validation_error = reason.what()});
    throw;
  } catch (...) {
    engine_api::fail_submission(self, {.header = {.kind = kind}, .name = name});
  }
}

}  // namespace c
}  // namespace hvcore::detail
