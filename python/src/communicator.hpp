// Binds a communicator for Python: how it connects, and its set-up calls. submitter.hpp has the
// collectives and the messages.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/interop/binding_access.hpp>
#include <hvcore/hvcore.hpp>

#include "backend/package_backend.hpp"
#include "backend/selection.hpp"
#include "group.hpp"
#include "submitter.hpp"

namespace hvcore::python {

using native_communicator = communicator<package_backend>;

/// Returns null, which is None in Python, if `made` is an empty communicator.
inline std::unique_ptr<native_communicator> wrap(native_communicator made) {
  return made ? std::make_unique<native_communicator>(std::move(made)) : nullptr;
}

/// Connects the ranks of `group`, or those of the launcher if that is null.
inline native_communicator connect(const config& settings, std::optional<backend_kind> kind,
                                   const named_group* group, bool cuda, std::optional<int> device,
                                   bool attaches_later) {
  const gpu_extension gpu = cuda ? gpu_extension(device, attaches_later) : gpu_extension();
  if (group == nullptr) {
    return native_communicator(package_backend(select_backend(kind), nullptr, gpu), settings);
  }
  const network_group members = group->for_backend();
  const detail::backend_selection selection = select_backend_for_group(kind, group->is_one_host);
  if (selection.choice.kind == backend_kind::shm && members.allgather && !group->is_one_host) {
    detail::raise<usage_error>({"the backend is shm, but the ranks are on several hosts"});
  }
  package_backend chosen(selection, &members, gpu);
  if (group->world_ranks.empty()) {
    return native_communicator(std::move(chosen), settings);
  }
  return detail::binding_access::connect_subgroup(std::move(chosen), settings, group->world_ranks);
}

inline submitter submitter_of(const native_communicator& comm) {
  // The engine owns the backend, and the submitter keeps the engine alive.
  const gpu_extension& gpu = comm.backend().gpu();
  return submitter({.engine = detail::binding_access::engine_of(comm),
                    .rank = comm.rank(),
                    .attach_gpu = [&gpu](int ordinal) { gpu.attach(ordinal); }});
}

/// Returns an array of bytes that shares ownership of a new fusion buffer's memory.
inline nb::object make_fusion_buffer(native_communicator& comm, std::size_t size) {
  using memory = std::shared_ptr<std::byte>;
  auto kept = std::make_unique<memory>();
  {
    const released_gil unlocked;
    *kept = comm.make_fusion_buffer<host_space>(size).memory();
  }
  const nb::capsule owner(kept.get(),
                          [](void* doomed) noexcept { delete static_cast<memory*>(doomed); });
  void* const data = kept.release()->get();
  return nb::cast(nb::ndarray<nb::array_api, std::uint8_t>(data, {size}, owner));
}

/// Adds the class Communicator and the function connect() to `module`.
inline void bind_communicator(nb::module_& module) {
  using self = native_communicator;
  using namespace nb::literals;
  const nb::call_guard<released_gil> unlocked;
  const auto place = [](const self& comm) {
    return nb::make_tuple(comm.rank(), comm.size(), comm.local_rank(), comm.local_size(),
                          comm.cross_rank(), comm.cross_size());
  };
  const auto parent_ranks = [](const self& comm) {
    return std::vector(comm.parent_ranks().begin(), comm.parent_ranks().end());
  };
  const auto synchronize = [](self& comm) {
    if (comm.backend().gpu().takes_cuda()) {
      comm.synchronize();
    }
  };
  const auto split = [](self& comm, int color, int key) { return wrap(comm.split(color, key)); };
  const auto subgroup = [](self& comm, std::vector<int> ranks) {
    return wrap(comm.subgroup(std::move(ranks), {.name = "subgroup"}));
  };
  const auto shrink = [](self& comm, bool needs_majority) {
    return comm.shrink({.needs_majority = needs_majority});
  };
  const auto start_timeline = [](self& comm, const std::string& path) {
    comm.start_timeline(path);
  };
  const auto stop_timeline = [](self& comm) { comm.stop_timeline(); };
  const auto fast_path_calls = [](const self& comm) {
    return detail::engine_api::fast_path_calls(*detail::binding_access::engine_of(comm));
  };
  // This changes when a resize replaces the communicator, if a submitter holds the old engine.
  const auto identity = [](const self& comm) {
    return reinterpret_cast<std::uintptr_t>(detail::binding_access::engine_of(comm).get());
  };

  module.def("connect", connect, "settings"_a, "kind"_a.none(), "group"_a.none(), "cuda"_a,
             "device"_a.none(), "attaches_later"_a, unlocked);
  nb::class_<self>(module, "Communicator")
      .def("submitter", submitter_of)
      .def("place", place)
      .def("parent_ranks", parent_ranks)
      .def("backend", [](const self& comm) { return comm.backend().choice().kind; })
      .def("stats", &self::stats)
      .def("fast_path_calls", fast_path_calls)
      .def("can_shrink", &self::can_shrink)
      .def("is_newcomer", &self::is_newcomer)
      .def("identity", identity)
      .def("takes_cuda", [](const self& comm) { return comm.backend().gpu().takes_cuda(); })
      .def("attach", [](const self& comm, int gpu) { comm.backend().gpu().attach(gpu); })
      .def("has_connected_gpus",
           [](const self& comm) { return comm.backend().gpu().is_connected(); })
      .def("synchronize", synchronize, unlocked)
      .def("make_fusion_buffer", make_fusion_buffer)
      .def("split", split, unlocked)
      .def("subgroup", subgroup, unlocked)
      .def("shrink", shrink, unlocked)
      .def("start_timeline", start_timeline, unlocked)
      .def("stop_timeline", stop_timeline, unlocked)
      .def("shutdown", &self::shutdown, unlocked);
}

}  // namespace hvcore::python
