// Defines what <hvcore/backend.hpp> declares.
#pragma once

#include <cstddef>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/negotiation/message.hpp>

namespace hvcore {

HVCORE_INLINE void merge_messages(const_bytes a, const_bytes b, std::vector<std::byte>& out) {
  out.resize(a.size() + b.size());
  out.resize(detail::write_merged(a, b, out.data()));
}

}  // namespace hvcore
