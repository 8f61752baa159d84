// Makes the calls that take splits, which are those of alltoall() and scatter().
#pragma once

#include <concepts>
#include <type_traits>

#include <hvcore/detail/api/calls.hpp>

namespace hvcore::detail::calls {

/// The first element of a braced list of options. It is a name, or else a whole alltoall_options in
/// braces, to which it then refers.
struct name_or_options : call_name {
  using call_name::call_name;
  name_or_options(const call_name& name) : call_name(name) {}            // NOLINT(*-explicit-*)
  name_or_options(const alltoall_options& options) : whole(&options) {}  // NOLINT(*-explicit-*)

  const alltoall_options* whole = nullptr;
};

/// The type of the options that are written as a braced list in a call of alltoall(). It is apart
/// from alltoall_options because programs rely on the exact type of `splits` there.
struct braced_alltoall_options {
  name_or_options name{};
  split_list splits{};
  cuda_stream stream = nullptr;
};

template <class Options>
concept options_of_alltoall = std::same_as<Options, braced_alltoall_options> ||
                              std::convertible_to<const Options&, const alltoall_options&>;

template <class Options>
using alltoall_options_for =
    std::conditional_t<std::same_as<Options, braced_alltoall_options>, Options, alltoall_options>;

/// Options of a type that converts to alltoall_options are converted by the caller, so that they
/// last as long as the call that refers to them.
template <class Options>
[[gnu::always_inline]] inline call make_alltoall(view_list input,
                                                 const alltoall_options_for<Options>& options) {
  if constexpr (std::same_as<Options, braced_alltoall_options>) {
    if (options.name.whole != nullptr) {
      return make<collective::alltoall>(input, *options.name.whole);
    }
  }
  return make<collective::alltoall>(input, options);
}

/// Makes the call of a scatter. Off the root, it leaves out the input's elements and the splits.
/// It is a template so that a header-only program compiles the algorithm only if it scatters.
template <std::same_as<scatter_options> Options>
class scatter_call {
 public:
  scatter_call(const view_list& input, const Options& options, int rank)
      : input_(input[0]), options_(options), is_root_(rank == options.root) {
    static constexpr layout empty;
    if (!is_root_) {
      input_.data = nullptr;
      input_.where = &empty;
    }
  }

  /// The call refers to this object.
  [[nodiscard]] call get() const {
    call made = make<collective::scatter>(view_list::of<with_kernels::no>(&input_), options_);
    if (!is_root_) {
      made.splits = {};
    }
    return made;
  }

 private:
  raw_view input_;
  const Options& options_;
  bool is_root_;
};

}  // namespace hvcore::detail::calls
