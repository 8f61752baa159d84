// Chooses the GPU of a rank.
#pragma once

#include <cstddef>
#include <optional>

#include <hvcore/detail/backends/cuda/device_ops.hpp>
#include <hvcore/detail/bootstrap/growth_environment.hpp>
#include <hvcore/detail/bootstrap/launchers.hpp>
#include <hvcore/detail/support/environment.hpp>

namespace HVCORE_CUDA_NAMESPACE {

/// Returns how many ranks the launcher has started on this host, or 0 if it does not say.
inline std::size_t launched_on_this_host() try {
  for (const launcher_variables& names : known_launchers) {
    if (names.local_size != nullptr && variable(names.local_size).is_set()) {
      return variable(names.local_size).as_count(0);
    }
  }
  return 0;
} catch (const usage_error&) {
  return 0;
}

/// Returns `wanted`, or else assigns the visible GPUs to the local ranks round robin. Throws
/// backend_error if there is no such GPU.
inline int choose_device(std::optional<int> wanted, const host_group& group) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a GPU (are a driver and a device present, and visible?)");
  if (count == 0 || (wanted && (*wanted < 0 || *wanted >= count))) {
    raise<backend_error>({"cannot find GPU ", wanted.value_or(0), ": ", count, " are visible"});
  }
  const topology& place = group.place();
  if (!wanted && place.size == 1 && is_newcomer_process()) {
    return expected_place().local_rank % count;
  }
  if (!wanted && place.local_rank == 0 && place.local_size < count &&
      static_cast<std::size_t>(place.local_size) < launched_on_this_host()) {
    group.watch().log(
        log_level::warning,
        concat({"this communicator has only ", place.local_size, " of the ",
                launched_on_this_host(), " ranks on this host. It takes the GPUs from 0 on, as ",
                "the others may do too; pass a device number to the backend"}));
  }
  return wanted.value_or(place.local_rank % count);
}

}  // namespace HVCORE_CUDA_NAMESPACE
