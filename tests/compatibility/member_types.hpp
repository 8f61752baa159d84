// Checks that the communicator's calls have the types that they had in release 0.1.0. Programs
// deduce the class from pointers to them, so none may move to a base class, and a name that had one
// overload must not get a second. This file also compiles against that release's headers.
#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <vector>

#include <hvcore/hvcore.hpp>

namespace member_types {

using namespace hvcore;
using comm = communicator<shm_backend>;
using view = tensor_view<float>;
using inputs = const const_view_group&;
using outputs = const view_group&;
using allocator = any_view (*)(std::size_t, const shape&);

/// The signature of a blocking call. Its `_async` form returns a request for the same result.
template <class Result, class... Arguments>
struct call {
  using blocking = Result (comm::*)(Arguments...);
  using async = basic_request<Result> (comm::*)(Arguments...);

  /// Compiles only if both names have such an overload in the communicator itself, because a
  /// pointer to a member of a base class does not convert as a template argument.
  template <blocking Blocking, async Async>
  static constexpr bool is_overload_of = true;

  /// Compiles only if neither name is overloaded.
  template <auto Blocking, auto Async>
  static constexpr bool is_type_of =
      std::same_as<decltype(Blocking), blocking> && std::same_as<decltype(Async), async>;
};

// clang-format off
static_assert(call<std::string, std::string, const broadcast_options&>::
    is_type_of<&comm::broadcast_bytes, &comm::broadcast_bytes_async>);
static_assert(call<std::vector<std::string>, std::string, const allgather_options&>::
    is_type_of<&comm::allgather_bytes, &comm::allgather_bytes_async>);
static_assert(call<void, const call_options&>::is_type_of<&comm::barrier, &comm::barrier_async>);
static_assert(call<int>::is_type_of<&comm::join, &comm::join_async>);
static_assert(call<void, const view&, const broadcast_options&>::
    is_type_of<&comm::broadcast<float, host_space>, &comm::broadcast_async<float, host_space>>);

static_assert(call<void, const view&, const allreduce_options&>::
    is_overload_of<&comm::allreduce, &comm::allreduce_async>);
static_assert(call<void, const view&, const view&, const allreduce_options&>::
    is_overload_of<&comm::allreduce, &comm::allreduce_async>);
static_assert(call<void, const view&, const reduce_options&>::
    is_overload_of<&comm::reduce, &comm::reduce_async>);
static_assert(call<void, const view&, const view&, const reduce_options&>::
    is_overload_of<&comm::reduce, &comm::reduce_async>);
static_assert(call<tensor<float>, const view&, const reducescatter_options&>::
    is_overload_of<&comm::reducescatter, &comm::reducescatter_async>);
static_assert(call<void, const view&, view, const reducescatter_options&>::
    is_overload_of<&comm::reducescatter, &comm::reducescatter_async>);
static_assert(call<tensor<float>, const view&, const allgather_options&>::
    is_overload_of<&comm::allgather, &comm::allgather_async>);
static_assert(call<void, const view&, view, const allgather_options&>::
    is_overload_of<&comm::allgather, &comm::allgather_async>);
static_assert(call<alltoall_result<float>, const view&, const alltoall_options&>::
    is_overload_of<&comm::alltoall, &comm::alltoall_async>);
static_assert(call<std::vector<std::size_t>, const view&, view, const alltoall_options&>::
    is_overload_of<&comm::alltoall, &comm::alltoall_async>);
static_assert(call<sparse_rows<int, float>, const tensor_view<int>&, const view&,
                   const sparse_allreduce_options&>::
    is_overload_of<&comm::sparse_allreduce, &comm::sparse_allreduce_async>);

static_assert(call<void, outputs, const allreduce_options&>::
    is_overload_of<&comm::grouped_allreduce, &comm::grouped_allreduce_async>);
static_assert(call<void, inputs, outputs, const allreduce_options&>::
    is_overload_of<&comm::grouped_allreduce, &comm::grouped_allreduce_async>);
static_assert(call<std::vector<any_tensor>, inputs, const allgather_options&>::
    is_overload_of<&comm::grouped_allgather, &comm::grouped_allgather_async>);
static_assert(call<void, inputs, allocator, const allgather_options&>::
    is_overload_of<&comm::grouped_allgather, &comm::grouped_allgather_async>);
static_assert(call<std::vector<any_tensor>, inputs, const reducescatter_options&>::
    is_overload_of<&comm::grouped_reducescatter, &comm::grouped_reducescatter_async>);
static_assert(call<void, inputs, allocator, const reducescatter_options&>::
    is_overload_of<&comm::grouped_reducescatter, &comm::grouped_reducescatter_async>);
// clang-format on

}  // namespace member_types
