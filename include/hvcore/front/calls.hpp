// From arguments and options to the engine's calls. Each refers to its arguments.
#pragma once

#include <string_view>

#include <hvcore/engine/call.hpp>
#include <hvcore/engine/collectives/allgather.hpp>
#include <hvcore/engine/collectives/allreduce.hpp>
#include <hvcore/engine/collectives/alltoall.hpp>
#include <hvcore/engine/collectives/broadcast.hpp>
#include <hvcore/engine/collectives/reducescatter.hpp>

namespace hvcore::detail::calls {

template <class Options>
call reducing(collective kind, runner run, view_list inputs, const Options& options) {
  return {.header = {.kind = kind,
                     .op = options.op,
                     .prescale = options.prescale,
                     .postscale = options.postscale},
          .name = options.name.view(),
          .inputs = inputs,
          .run = run,
          .stream = options.stream};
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

inline call reducescatter(view_list inputs, const reducescatter_options& options) {
  return reducing(collective::reducescatter, &run_reducescatter, inputs, options);
}

inline call broadcast(view_list tensor, const broadcast_options& options) {
  return {.header = {.kind = collective::broadcast, .root = options.root},
          .name = options.name.view(),
          .inputs = tensor,
          .in_place = true,
          .run = &run_broadcast,
          .stream = options.stream};
}

inline call allgather(view_list inputs, const allgather_options& options) {
  return {.header = {.kind = collective::allgather},
          .name = options.name.view(),
          .inputs = inputs,
          .run = &run_allgather,
          .stream = options.stream};
}

inline call allgather_bytes(const tensor_view<char>& own, const allgather_options& options) {
  call made = allgather(view_list::of<with_kernels::no>(&own), options);
  made.header.kind = collective::allgather_bytes;
  return made;
}

/// An allgather to which only the root contributes.
inline call broadcast_bytes(const tensor_view<char>& own, const broadcast_options& options) {
  return {.header = {.kind = collective::broadcast_bytes, .root = options.root},
          .name = options.name.view(),
          .inputs = view_list::of<with_kernels::no>(&own),
          .run = &run_allgather};
}

inline call alltoall(view_list inputs, const alltoall_options& options) {
  return {.header = {.kind = collective::alltoall},
          .name = options.name.view(),
          .inputs = inputs,
          .splits = options.splits,
          .run = &run_alltoall,
          .stream = options.stream};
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
