// Defines what <hvcore/backends/hierarchical.hpp> declares.
#pragma once

#include <memory>
#include <utility>

#include <hvcore/backends/hierarchical.hpp>
#include <hvcore/detail/backends/hierarchical/core.hpp>

namespace hvcore::detail::hierarchical {

HVCORE_OUT_OF_LINE std::unique_ptr<transport> make_two_level_transport(
    std::unique_ptr<transport> cross, const local_recipe& recipe) {
  return std::make_unique<core>(std::move(cross), recipe);
}

}  // namespace hvcore::detail::hierarchical
