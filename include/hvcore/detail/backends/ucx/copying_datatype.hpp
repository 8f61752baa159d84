// A datatype with which UCX sends from a copy, whatever its zero-copy threshold is.
#pragma once

#include <ucp/api/ucp.h>

#include <cstddef>

#include <hvcore/detail/backends/ucx/worker.hpp>
#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail::ucx {

/// One element of this datatype is a `const_bytes`, and what travels is the bytes that it refers
/// to. It is only for sending.
class copying_datatype {
 public:
  copying_datatype() {
    static constexpr ucp_generic_dt_ops_t operations{
        .start_pack = &start_pack,
        .start_unpack = nullptr,
        .packed_size = [](void* state) { return static_cast<const_bytes*>(state)->size(); },
        .pack = &pack,
        .unpack = nullptr,
        .finish = [](void* /*state*/) {}};
    check(ucp_dt_create_generic(&operations, nullptr, &type_), "create a datatype");
  }

  copying_datatype(const copying_datatype&) = delete;
  copying_datatype& operator=(const copying_datatype&) = delete;
  ~copying_datatype() { ucp_dt_destroy(type_); }

  [[nodiscard]] ucp_datatype_t get() const { return type_; }

 private:
  static void* start_pack(void* /*context*/, const void* element, std::size_t /*count*/) {
    return const_cast<void*>(element);  // NOLINT(*-const-cast): the state is only read.
  }

  static std::size_t pack(void* state, std::size_t offset, void* into, std::size_t most) {
    const const_bytes part = window(*static_cast<const_bytes*>(state), offset, most);
    copy_bytes(static_cast<std::byte*>(into), part.data(), part.size());
    return part.size();
  }

  ucp_datatype_t type_ = 0;
};

}  // namespace hvcore::detail::ucx
