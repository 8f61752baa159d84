// Describes a model's parameters, checks that all ranks have the same ones, and broadcasts them.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/communicator.hpp>
#include <hvcore/detail/support/record.hpp>
#include <hvcore/detail/transport/all_or_none.hpp>

namespace hvcore {

/// One parameter of a model.
struct parameter {
  /// The name, which must be unique within the model and equal on all ranks.
  std::string name;

  /// A view of the parameter's value, which the caller owns. Parameters whose views are equal are
  /// shared (tied), and have one gradient. Other values that are trained must not overlap.
  any_view value;

  /// Whether the parameter is not trained. A frozen parameter is broadcast, but has no gradient.
  bool frozen = false;
};

namespace detail {

/// Throws a usage_error that names the parameter, followed by `why`.
[[noreturn]] void reject_parameter(const parameter& which, text_pieces why);

/// Throws usage_error unless a reducer with these properties can train the parameter.
void check_trainable(const parameter& which, bool gradients_are_on_device, bool is_sharded);

/// Returns, for each parameter, the index of its original: the first parameter that it is shared
/// with, or itself. Throws usage_error if two parameters have one name, or overlap without being
/// shared.
std::vector<std::size_t> find_originals(std::span<const parameter> all);

/// Returns a line for each parameter, with everything about it that must be equal on all ranks.
std::vector<std::string> describe_parameters(std::span<const parameter> all,
                                             std::span<const std::size_t> originals);

/// Compares the `lines` of rank `rank` with the record of rank 0's. Returns an error message about
/// the first difference, or an empty string.
std::string find_difference(std::string_view name, std::string_view record_of_rank_0, int rank,
                            std::span<const std::string> lines);

/// Throws mismatch_error on all ranks unless their `lines` are equal. It is collective.
/// Negotiation cannot find such a difference, since calls with different names just wait for each
/// other.
template <class Backend>
void check_all_have(communicator<Backend>& comm, const std::string& name,
                    std::span<const std::string> lines) {
  std::string own;
  for (const std::string& line : lines) {
    write_text(own, line);
  }
  const std::string first = comm.broadcast_bytes(own, {.name = name});
  const std::string difference = find_difference(name, first, comm.rank(), lines);
  raise_first_problem<mismatch_error>(
      comm.allgather_bytes(difference, {.name = name + " compared"}));
}

}  // namespace detail

/// Overwrites the values on every rank with those of rank `options.root`. Every rank must call it.
///
/// Throws mismatch_error if the ranks' lists differ in a name, type, shape, sharing or `frozen`.
/// Throws usage_error if a name appears twice, or if values overlap without being shared.
template <class Backend>
void broadcast_parameters(communicator<Backend>& comm, std::span<const parameter> all,
                          const broadcast_options& options = {}) {
  const std::string name = options.name.empty() ? "parameters" : std::string(options.name.view());
  const std::vector<std::size_t> originals = detail::find_originals(all);
  detail::check_all_have(comm, name, detail::describe_parameters(all, originals));
  std::vector<request> requests;
  for (std::size_t index = 0; index < all.size(); ++index) {
    if (originals[index] == index) {
      requests.push_back(comm.broadcast_async(
          all[index].value,
          {.name = name + "/" + all[index].name, .root = options.root, .stream = options.stream}));
    }
  }
  wait_all(requests);
}

}  // namespace hvcore

#if !defined(HVCORE_SEPARATE_COMPILATION)
#include <hvcore/detail/impl/parameters.hpp>
#endif
