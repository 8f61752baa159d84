// Makes the calls of the reductions that may have to widen their input to float.
#pragma once

#include <type_traits>

#include <hvcore/detail/api/arguments.hpp>
#include <hvcore/detail/api/calls.hpp>
#include <hvcore/detail/api/widening.hpp>

namespace hvcore::detail::calls {

template <class Backend, collective Kind, class T, class Space, class Output, class Options>
call reduction_into(const tensor_view<T, Space>& input, const Output& output,
                    const Options& options) {
  using as = arguments<Backend>;
  // A scan keeps its running total in float, whatever the type of the output.
  using wide = std::conditional_t<traits_of(Kind).is_scan, float, typename Output::value_type>;
  return out_of_place<Kind>(as::reduced_input(input), as::output_for(input, output), options,
                            widening_for<T, Space, wide>());
}

template <collective Kind, class Options>
call grouped_reduction_into(const const_view_group& inputs, const view_group& outputs,
                            const Options& options) {
  // The element type depends on `Options`, so that only a use of this function compiles kernels.
  return out_of_place<Kind>(list_of(inputs), list_of(outputs), options,
                            widening_for<std::void_t<Options>, any_space>());
}

/// `output` is a `View`, or an allocator that returns one.
template <class Backend, class View, class T, class Space, class Output>
call reducescatter_into(const tensor_view<T, Space>& input, const Output& output,
                        const reducescatter_options& options) {
  return out_of_place<collective::reducescatter>(
      arguments<Backend>::reduced_input(input), type_of_output<View>(output), options,
      widening_for<T, Space, typename View::value_type>());
}

template <class Backend, collective Kind, class T, class Space>
call scan_in_place(const tensor_view<T, Space>& tensor, const scan_options& options) {
  return in_place<Kind>(arguments<Backend>::reduced_in_place(tensor), options,
                        widening_for<T, Space>());
}

}  // namespace hvcore::detail::calls
