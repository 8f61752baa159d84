// From typed arguments to the engine's calls. Each refers to its arguments.
#pragma once

#include <concepts>
#include <type_traits>

#include <hvcore/engine/call.hpp>
#include <hvcore/engine/collectives/allgather.hpp>
#include <hvcore/engine/collectives/allreduce.hpp>
#include <hvcore/engine/collectives/alltoall.hpp>
#include <hvcore/engine/collectives/broadcast.hpp>
#include <hvcore/engine/collectives/reducescatter.hpp>

namespace hvcore::detail::calls {

enum class access : bool { read, write };

/// One tensor as an argument. The checks at compile time are all here, so that each is one short
/// message.
template <access Access, with_kernels Kernels, class T, class Space>
view_list argument(const tensor_view<T, Space>& view) {
  static_assert(std::same_as<Space, host_space>,
                "hvcore: this backend cannot use the tensor's memory space");
  static_assert(Access == access::read || !std::is_const_v<T>,
                "hvcore: an output must not be const");
  static_assert(Kernels == with_kernels::no || reducible<std::remove_cv_t<T>>,
                "hvcore: only float, double, float16, bfloat16, integers and bool can be reduced");
  return view_list::of<Kernels>(&view);
}

template <class View>
view_list input(const View& view) {
  return argument<access::read, with_kernels::no>(view);
}

template <class View>
view_list reduced_input(const View& view) {
  return argument<access::read, with_kernels::yes>(view);
}

template <class View>
view_list reduced_in_place(const View& view) {
  return argument<access::write, with_kernels::yes>(view);
}

template <class In, class T, class Space>
view_list output_of(const tensor_view<T, Space>& view) {
  static_assert(std::same_as<std::remove_cv_t<In>, std::remove_cv_t<T>>,
                "hvcore: the input and the output must have the same element type");
  return argument<access::write, with_kernels::no>(view);
}

template <class Options>
call reducing(collective kind, runner run, view_list inputs, const Options& options) {
  return {.header = {.kind = kind,
                     .op = options.op,
                     .prescale = options.prescale,
                     .postscale = options.postscale},
          .name = options.name.view(),
          .inputs = inputs,
          .run = run};
}

inline call allreduce(view_list tensors, const allreduce_options& options) {
  call made = reducing(collective::allreduce, &run_allreduce, tensors, options);
  made.header.wire = options.compression;
  made.codecs = options.compression.kernels();
  made.in_place = true;
  return made;
}

inline call reduce(view_list tensors, const reduce_options& options) {
  call made = reducing(collective::reduce, &run_allreduce, tensors, options);
  made.header.root = options.root;
  made.in_place = true;
  return made;
}

/// The out-of-place form of an in-place call.
inline call into(view_list outputs, call made) {
  made.outputs = outputs;
  made.in_place = false;
  return made;
}

template <class In, class Space, class Output>
call allreduce(const tensor_view<In, Space>& input, const Output& output,
               const allreduce_options& options) {
  return into(output_of<In>(output), allreduce(reduced_input(input), options));
}

template <class In, class Space, class Output>
call reduce(const tensor_view<In, Space>& input, const Output& output,
            const reduce_options& options) {
  return into(output_of<In>(output), reduce(reduced_input(input), options));
}

inline call reducescatter(view_list inputs, const reducescatter_options& options) {
  return reducing(collective::reducescatter, &run_reducescatter, inputs, options);
}

template <class View>
call broadcast(const View& tensor, const broadcast_options& options) {
  return {.header = {.kind = collective::broadcast, .root = options.root},
          .name = options.name.view(),
          .inputs = argument<access::write, with_kernels::no>(tensor),
          .in_place = true,
          .run = &run_broadcast};
}

inline call allgather(view_list inputs, const allgather_options& options) {
  return {.header = {.kind = collective::allgather},
          .name = options.name.view(),
          .inputs = inputs,
          .run = &run_allgather};
}

inline call allgather_bytes(const tensor_view<char>& own, const allgather_options& options) {
  call made = allgather(input(own), options);
  made.header.kind = collective::allgather_bytes;
  return made;
}

/// An allgather to which only the root contributes.
inline call broadcast_bytes(const tensor_view<char>& own, const broadcast_options& options) {
  return {.header = {.kind = collective::broadcast_bytes, .root = options.root},
          .name = options.name.view(),
          .inputs = input(own),
          .run = &run_allgather};
}

inline call alltoall(view_list inputs, const alltoall_options& options) {
  return {.header = {.kind = collective::alltoall},
          .name = options.name.view(),
          .inputs = inputs,
          .splits = options.splits,
          .run = &run_alltoall};
}

/// A barrier, or a set-up call with the properties that ranks must agree on.
inline call without_tensors(collective kind, const call_options& options,
                            std::string_view details = {}) {
  return {.header = {.kind = kind}, .name = options.name.view(), .details = details};
}

inline call join() {
  const auto runner_for = [](collective kind) -> runner {
    switch (kind) {
      case collective::allreduce:
      case collective::reduce:
        return &run_allreduce;
      case collective::reducescatter:
        return &run_reducescatter;
      case collective::broadcast:
        return &run_broadcast;
      case collective::alltoall:
        return &run_alltoall;
      default:
        return &run_allgather;  // Or it has no tensors, and nothing runs.
    }
  };
  return {.header = {.kind = collective::join}, .runner_for = runner_for};
}

}  // namespace hvcore::detail::calls
