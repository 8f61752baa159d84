// Stands for mpi_backend in hvcore._core, which does not link MPI.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include <hvcore/detail/transport/forwarding_backend.hpp>

#include "plugin_loader.hpp"

namespace hvcore::python {

/// What hvcore._mpi offers. Each transport wraps an mpi_backend that is not yet connected.
struct mpi_table {
  std::unique_ptr<detail::transport> (*make)();
  std::unique_ptr<detail::transport> (*split)(detail::transport& parent,
                                              std::span<const int> members);
};

/// Forwards the operations of <hvcore/backend.hpp> to an mpi_backend in the plugin.
class mpi_plugin_backend : public detail::forwarding_backend {
 public:
  /// Throws load_error.
  mpi_plugin_backend() : mpi_plugin_backend(mpi.load()) {}

  backend_properties connect(const backend_context& context) { return target().connect(context); }

  [[nodiscard]] bool reduces_segments() const { return target().reduces_segments(); }
  bool can_reduce(element_type type, reduce_op op) { return target().reduces_array(type, op); }

  void reduce_array(const std::byte* input, std::byte* output, std::size_t count, element_type type,
                    reduce_op op, int root) {
    target().reduce_array(input, output, count, type, op, root);
  }

  /// The transport of an overlapping_backend ignores the last argument.
  void start_alltoall(std::span<const const_bytes> sends, std::span<const mutable_bytes> receives) {
    target().start_alltoall(sends, receives, 0);
  }

  void finish_alltoall() { target().finish_alltoall(); }
  void delegate_exchanges(std::span<const int> ranks) { target().delegate_exchanges(ranks); }
  void speak_for(int rank) { target().speak_for(rank); }
  void end_exchange() { target().end_exchange(); }

  mpi_plugin_backend split(std::span<const int> members) {
    return mpi_plugin_backend(table_.split(target(), members), table_);
  }

 private:
  static constexpr plugin<mpi_table> mpi{"hvcore._mpi", "MPI"};

  explicit mpi_plugin_backend(const mpi_table& table) : mpi_plugin_backend(table.make(), table) {}

  mpi_plugin_backend(std::unique_ptr<detail::transport> made, const mpi_table& table)
      : forwarding_backend(std::move(made)), table_(table) {}

  mpi_table table_;
};

}  // namespace hvcore::python

template <>
inline constexpr bool hvcore::detail::only_forwards<hvcore::python::mpi_plugin_backend> = true;
