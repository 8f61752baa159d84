// Forward declarations, for headers that mention hvcore's types without using them:
//
//     void train(hvcore::communicator<hvcore::shm_backend>& comm);
//
// This header includes nothing. any_backend, hierarchical_backend and the GPU backends cannot be
// declared apart from their definitions, so include their own headers.
#pragma once

namespace hvcore {

struct host_space;
struct cuda_space;
struct any_space;

struct float16;
struct bfloat16;
struct float8_e4m3;
struct float8_e5m2;

template <class T, class Space = host_space>
class tensor_view;
using any_view = tensor_view<void, any_space>;
using any_const_view = tensor_view<const void, any_space>;

template <class T, class Space = host_space>
class tensor;
using any_tensor = tensor<void, any_space>;

template <class Space = host_space>
class fusion_buffer;

struct config;
struct statistics;

class call_name;
class split_list;
struct call_options;
struct allreduce_options;
struct reduce_options;
struct reducescatter_options;
struct sparse_allreduce_options;
struct scan_options;
struct broadcast_options;
struct allgather_options;
struct gather_options;
struct scatter_options;
struct alltoall_options;
struct message_options;
struct shrink_options;

template <class Result>
class basic_request;

/// A request for a collective that returns nothing.
using request = basic_request<void>;

template <class Backend>
class communicator;

class shm_backend;
class mpi_backend;
class gloo_backend;
class ucx_backend;
class oneccl_backend;

class elastic_state;
class membership;
class metric_averages;
class sampler;

}  // namespace hvcore
