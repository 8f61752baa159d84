// Defines what <hvcore/detail/transport/transport.hpp> declares.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

#include <hvcore/detail/os/memory.hpp>
#include <hvcore/detail/transport/transport.hpp>

namespace hvcore::detail {

[[gnu::cold]] HVCORE_INLINE shared_block transport::allocate_private(std::size_t size) const {
  check_fits_in_memory(static_cast<std::size_t>(place().local_size), size);
  check_fits_in_control_group(control_groups(), size);
  // A mapping cannot be empty, hence the extra byte.
  // NOLINTNEXTLINE(modernize-make-shared)
  const std::shared_ptr<mapping> pages(new mapping(size + 1, MAP_PRIVATE | MAP_ANONYMOUS));
  return {.memory = {pages, pages->data()}};
}

}  // namespace hvcore::detail
