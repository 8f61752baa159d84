// The communicator, through which a rank makes all its collective calls.
#pragma once

#include <concepts>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/api/arguments.hpp>
#include <hvcore/detail/api/calls.hpp>
#include <hvcore/detail/api/messages.hpp>
#include <hvcore/detail/api/outputs.hpp>
#include <hvcore/detail/api/reductions.hpp>
#include <hvcore/detail/api/sparse.hpp>
#include <hvcore/detail/api/splits.hpp>
#include <hvcore/detail/api/widening.hpp>
#include <hvcore/detail/interface/engine_api.hpp>
#include <hvcore/detail/recovery/regroup.hpp>
#include <hvcore/detail/recovery/spare_rank_source.hpp>
#include <hvcore/fusion_buffer.hpp>
#include <hvcore/fwd.hpp>
#include <hvcore/limits.hpp>
#include <hvcore/request.hpp>
#include <hvcore/version.hpp>

namespace hvcore {

/// One rank's handle on a group of ranks, like an MPI communicator. `Backend` must satisfy the
/// concept `backend`. A communicator is move-only. Any thread may call it, and several at once.
///
/// Every rank must make every collective call. Each collective blocks, and has an `_async` form
/// that returns a request. Ranks match calls by `options.name`, so named `_async` calls may start
/// in any order. Blocking calls on one thread need the same order on all ranks. Unnamed calls match
/// by their order among unnamed calls.
///
/// Every collective may throw the following. After the first two, the communicator stays usable.
/// - usage_error, if this rank's arguments are wrong.
/// - mismatch_error, if the ranks disagree about the collective, types, shapes or options.
/// - peer_error, timeout_error or backend_error, if a rank is lost or late, or the backend fails.
template <class Backend>
class communicator {
  static_assert(hvcore::backend<Backend>, "hvcore: this type is not a backend");

  template <class T>
  using value_t = std::remove_cv_t<T>;
  using as = detail::arguments<Backend>;
  using kind = detail::collective;

 public:
  using backend_type = Backend;

  /// The default memory space of fusion buffers. Tensors in host_space work on every backend.
  using space = std::conditional_t<detail::device_backend<Backend>, cuda_space, host_space>;

  /// Connects to the other ranks, with the settings from the environment. It blocks until all ranks
  /// have constructed their communicators, and throws timeout_error after config::start_timeout.
  communicator()
    requires std::default_initializable<Backend>
      : communicator(Backend()) {}

  /// Connects to the other ranks. Throws mismatch_error if settings that must be equal are not.
  explicit communicator(const config& settings)
    requires std::default_initializable<Backend>
      : communicator(Backend(), settings) {}

  /// Connects to the other ranks through a backend that the caller has constructed.
  explicit communicator(Backend chosen, const config& settings = {})
      : communicator(std::move(chosen), settings, {}) {
    if (!settings.timeline.empty() && !is_newcomer()) {
      start_timeline(settings.timeline);
    }
  }

  /// Leaves `other` empty.
  communicator(communicator&& other) noexcept = default;

  /// Shuts the previous communicator down, and leaves `other` empty.
  communicator& operator=(communicator&& other) noexcept {
    communicator previous(std::move(other));
    engine_.swap(previous.engine_);
    std::swap(exceptions_at_start_, previous.exceptions_at_start_);
    return *this;
  }

  /// Calls shutdown(), which does not wait for the other ranks.
  ~communicator() {
    const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
    shutdown(unwinding ? "an exception was propagating" : "");
  }

  /// Is false after a move, and if split() or subgroup() left this rank out. Most other calls on
  /// such an empty communicator throw usage_error.
  explicit operator bool() const { return engine_ != nullptr; }

  /// Returns this rank's number in the group, from 0 to size() - 1.
  [[nodiscard]] int rank() const { return group().place.rank; }

  /// Returns the number of ranks in the group.
  [[nodiscard]] int size() const { return group().place.size; }

  /// Returns this rank's number among the ranks on its host.
  [[nodiscard]] int local_rank() const { return group().place.local_rank; }

  /// Returns the number of ranks on this rank's host.
  [[nodiscard]] int local_size() const { return group().place.local_size; }

  /// Returns this rank's number among the ranks that have the same local_rank().
  [[nodiscard]] int cross_rank() const { return group().place.cross_rank; }

  /// Returns the number of ranks that have the same local_rank(), one on each host at most.
  [[nodiscard]] int cross_size() const { return group().place.cross_size; }

  /// If split(), subgroup() or shrink() made this communicator, returns the number that each rank
  /// had in the parent. The list leaves out replacements and newcomers. On those, it is empty.
  [[nodiscard]] std::span<const int> parent_ranks() const { return group().origin.parent_ranks; }

  /// Whether this process has come to a job that was already running, as a newcomer or because
  /// spawn() started it for a lost rank. It is true up to the first communicator of the whole job.
  [[nodiscard]] bool is_replacement() const { return group().origin.is_replacement; }

  /// Whether this process has yet to be admitted to its job, which run_elastic() sees to. Until
  /// then, its rank and size are those that the launcher expects, and calls throw usage_error.
  [[nodiscard]] bool is_newcomer() const { return group().is_newcomer; }

  /// Returns the CUDA device that this rank's GPU tensors must be on.
  [[nodiscard]] int device() const
    requires detail::device_backend<Backend>
  {
    return group().gpu->ordinal();
  }

  /// Waits for all collectives that are still queued on the GPU, and throws if any of them failed.
  /// Of the collectives in graphs, it covers those that the GPU has begun.
  void synchronize()
    requires detail::device_backend<Backend>
  {
    detail::engine_api::wait_for_gpu(engine(), group().gpu->last_batch(), nullptr);
    detail::engine_api::wait_for_gpu(engine(), group().gpu->last_replay(), nullptr);
  }

  /// Returns the backend, which the communicator owns.
  [[nodiscard]] const Backend& backend() const { return transport().wrapped(); }

  /// Returns the settings with which the communicator was made.
  [[nodiscard]] const config& settings() const { return group().settings; }

  /// Returns what this rank has done since the communicator was made. It involves no other rank.
  [[nodiscard]] statistics stats() const { return detail::engine_api::stats(engine()); }

  /// Returns `stem` followed by a number that this communicator has not returned before. Ranks that
  /// ask in the same order get the same names, so the parts of a program can keep their names
  /// apart.
  [[nodiscard]] std::string unique_name(std::string_view stem) {
    return detail::concat({stem, detail::engine_api::next_serial_number(engine())});
  }

  /// Ends the communicator without waiting for the other ranks. Pending and later calls throw
  /// usage_error on this rank. A rank that still needs this one gets a peer_error with the
  /// `reason`. It is safe to call while other threads are making calls.
  void shutdown(std::string_view reason = {}) noexcept {
    if (engine_) {
      detail::engine_api::shut_down(*engine_, reason);
    }
  }

  // ---- Allreduce ----

  /// Replaces `tensor` by the element-wise reduction of all ranks' tensors, which is their sum by
  /// default. The tensors must have the same type and shape. Every rank gets the same bits.
  template <class T, class Space>
  void allreduce(const tensor_view<T, Space>& tensor, const allreduce_options& options = {}) {
    run(detail::calls::in_place<kind::allreduce>(as::reduced_in_place(tensor), options));
  }

  /// Starts an allreduce() in place. Leave `tensor` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] request allreduce_async(const tensor_view<T, Space>& tensor,
                                        const allreduce_options& options = {}) {
    return start(detail::calls::in_place<kind::allreduce>(as::reduced_in_place(tensor), options));
  }

  /// Writes the element-wise reduction of all ranks' inputs to `output`. The output may be the
  /// input itself, but must not overlap it in any other way. If the input has a type that is
  /// narrower than float, the output may be of float, and then nothing is rounded to that type.
  template <class In, class InSpace, class Out, class OutSpace>
  void allreduce(const tensor_view<In, InSpace>& input, const tensor_view<Out, OutSpace>& output,
                 const allreduce_options& options = {}) {
    run(detail::calls::reduction_into<Backend, kind::allreduce>(input, output, options));
  }

  /// Starts an allreduce() into `output`. Do not touch the tensors until the request has finished.
  template <class In, class InSpace, class Out, class OutSpace>
  [[nodiscard]] request allreduce_async(const tensor_view<In, InSpace>& input,
                                        const tensor_view<Out, OutSpace>& output,
                                        const allreduce_options& options = {}) {
    return start(detail::calls::reduction_into<Backend, kind::allreduce>(input, output, options));
  }

  // ---- Reduce ----

  /// Replaces the tensor of rank `options.root` by the element-wise reduction of all ranks'
  /// tensors. The other ranks' tensors stay as they are.
  template <class T, class Space>
  void reduce(const tensor_view<T, Space>& tensor, const reduce_options& options = {}) {
    run(detail::calls::in_place<kind::reduce>(as::reduced_in_place(tensor), options));
  }

  /// Starts a reduce() in place. Leave `tensor` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] request reduce_async(const tensor_view<T, Space>& tensor,
                                     const reduce_options& options = {}) {
    return start(detail::calls::in_place<kind::reduce>(as::reduced_in_place(tensor), options));
  }

  /// Writes the element-wise reduction of all ranks' inputs to `output` on rank `options.root`. The
  /// other ranks' outputs are not used and may be empty, but they have the same element type. That
  /// may be float for a narrower input.
  template <class In, class InSpace, class Out, class OutSpace>
  void reduce(const tensor_view<In, InSpace>& input, const tensor_view<Out, OutSpace>& output,
              const reduce_options& options = {}) {
    run(detail::calls::reduction_into<Backend, kind::reduce>(input, output, options));
  }

  /// Starts a reduce() into `output`. Do not touch the tensors until the request has finished.
  template <class In, class InSpace, class Out, class OutSpace>
  [[nodiscard]] request reduce_async(const tensor_view<In, InSpace>& input,
                                     const tensor_view<Out, OutSpace>& output,
                                     const reduce_options& options = {}) {
    return start(detail::calls::reduction_into<Backend, kind::reduce>(input, output, options));
  }

  // ---- Reducescatter ----

  /// Reduces all ranks' inputs element by element, and returns this rank's rows of the result,
  /// which are those that shard_rows() gives. The inputs must have the same type and shape.
  template <class T, class Space>
  [[nodiscard]] tensor<value_t<T>, Space> reducescatter(const tensor_view<T, Space>& input,
                                                        const reducescatter_options& options = {}) {
    return run(detail::calls::make<kind::reducescatter>(as::reduced_input(input), options),
               detail::tensor_output<value_t<T>, Space>());
  }

  /// Starts a reducescatter(). Leave `input` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] basic_request<tensor<value_t<T>, Space>> reducescatter_async(
      const tensor_view<T, Space>& input, const reducescatter_options& options = {}) {
    return start(detail::calls::make<kind::reducescatter>(as::reduced_input(input), options),
                 detail::tensor_output<value_t<T>, Space>());
  }

  /// Writes this rank's rows of the reduction to `output`, which is a view or an allocator. The
  /// output may be those same rows of `input`. It may be of float for a narrower input.
  template <class T, class Space, detail::shard_output_for<value_t<T>, Space> Output>
  void reducescatter(const tensor_view<T, Space>& input, Output output,
                     const reducescatter_options& options = {}) {
    using view = detail::shard_view_t<Output, value_t<T>, Space>;
    run(detail::calls::reducescatter_into<Backend, view>(input, output, options),
        detail::caller_output<view, Output&>(output));
  }

  /// Starts a reducescatter() into `output`. Do not touch the tensors until the request has
  /// finished.
  template <class T, class Space, detail::shard_output_for<value_t<T>, Space> Output>
  [[nodiscard]] request reducescatter_async(const tensor_view<T, Space>& input, Output output,
                                            const reducescatter_options& options = {}) {
    using view = detail::shard_view_t<Output, value_t<T>, Space>;
    const detail::call call =
        detail::calls::reducescatter_into<Backend, view>(input, output, options);
    return start(call, detail::caller_output<view, Output>(std::move(output)));
  }

  // ---- Scan ----

  /// Replaces `tensor` by the element-wise reduction of the tensors of the ranks from 0 to this
  /// one, in rank order. The tensors must have the same type and shape.
  template <class T, class Space>
  void scan(const tensor_view<T, Space>& tensor, const scan_options& options = {}) {
    run(detail::calls::scan_in_place<Backend, kind::scan>(tensor, options));
  }

  /// Starts a scan() in place. Leave `tensor` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] request scan_async(const tensor_view<T, Space>& tensor,
                                   const scan_options& options = {}) {
    return start(detail::calls::scan_in_place<Backend, kind::scan>(tensor, options));
  }

  /// Writes the result of a scan() to `output`, which follows the rules of allreduce().
  template <class In, class InSpace, class Out, class OutSpace>
  void scan(const tensor_view<In, InSpace>& input, const tensor_view<Out, OutSpace>& output,
            const scan_options& options = {}) {
    run(detail::calls::reduction_into<Backend, kind::scan>(input, output, options));
  }

  /// Starts a scan() into `output`. Do not touch the tensors until the request has finished.
  template <class In, class InSpace, class Out, class OutSpace>
  [[nodiscard]] request scan_async(const tensor_view<In, InSpace>& input,
                                   const tensor_view<Out, OutSpace>& output,
                                   const scan_options& options = {}) {
    return start(detail::calls::reduction_into<Backend, kind::scan>(input, output, options));
  }

  /// Replaces `tensor` by the element-wise reduction of the tensors of the lower ranks. Rank 0
  /// gets the identity of `options.op`, such as 0 for a sum.
  template <class T, class Space>
  void exclusive_scan(const tensor_view<T, Space>& tensor, const scan_options& options = {}) {
    run(detail::calls::scan_in_place<Backend, kind::exclusive_scan>(tensor, options));
  }

  /// Starts an exclusive_scan() in place. Leave `tensor` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] request exclusive_scan_async(const tensor_view<T, Space>& tensor,
                                             const scan_options& options = {}) {
    return start(detail::calls::scan_in_place<Backend, kind::exclusive_scan>(tensor, options));
  }

  /// Writes the result of an exclusive_scan() to `output`, which follows the rules of allreduce().
  template <class In, class InSpace, class Out, class OutSpace>
  void exclusive_scan(const tensor_view<In, InSpace>& input,
                      const tensor_view<Out, OutSpace>& output, const scan_options& options = {}) {
    run(detail::calls::reduction_into<Backend, kind::exclusive_scan>(input, output, options));
  }

  /// Starts an exclusive_scan() into `output`. Do not touch the tensors until the request has
  /// finished.
  template <class In, class InSpace, class Out, class OutSpace>
  [[nodiscard]] request exclusive_scan_async(const tensor_view<In, InSpace>& input,
                                             const tensor_view<Out, OutSpace>& output,
                                             const scan_options& options = {}) {
    return start(
        detail::calls::reduction_into<Backend, kind::exclusive_scan>(input, output, options));
  }

  // ---- Sparse allreduce ----

  /// Sums or averages a large tensor of which each rank has only a few rows, such as the gradient
  /// of an embedding. `indices[i]` is the row number of `rows[i]`, and absent rows count as zeros.
  /// Returns every row that any rank has, once, in ascending order of index.
  template <std::integral Index, class T, class Space>
  [[nodiscard]] sparse_rows<value_t<Index>, value_t<T>, Space> sparse_allreduce(
      const tensor_view<Index, Space>& indices, const tensor_view<T, Space>& rows,
      const sparse_allreduce_options& options = {}) {
    return run(detail::sparse_call(as::input(indices), as::reduced_input(rows), options).get(),
               detail::sparse_output<value_t<Index>, value_t<T>, Space>(options));
  }

  /// Starts a sparse_allreduce(). Do not touch the tensors until the request has finished.
  template <std::integral Index, class T, class Space>
  [[nodiscard]] basic_request<sparse_rows<value_t<Index>, value_t<T>, Space>>
  sparse_allreduce_async(const tensor_view<Index, Space>& indices,
                         const tensor_view<T, Space>& rows,
                         const sparse_allreduce_options& options = {}) {
    return start(detail::sparse_call(as::input(indices), as::reduced_input(rows), options).get(),
                 detail::sparse_output<value_t<Index>, value_t<T>, Space>(options));
  }

  // ---- Broadcast ----

  /// Overwrites `tensor` with that of rank `options.root`. All must have the same type and shape.
  template <class T, class Space>
  void broadcast(const tensor_view<T, Space>& tensor, const broadcast_options& options = {}) {
    run(detail::calls::in_place<kind::broadcast>(as::in_place(tensor), options));
  }

  /// Starts a broadcast(). Leave `tensor` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] request broadcast_async(const tensor_view<T, Space>& tensor,
                                        const broadcast_options& options = {}) {
    return start(detail::calls::in_place<kind::broadcast>(as::in_place(tensor), options));
  }

  // ---- Allgather ----

  /// Returns the rows of all ranks' inputs, in rank order. The number of rows, which is the first
  /// extent, may differ between ranks. The type and the other extents must be the same.
  template <class T, class Space>
  [[nodiscard]] tensor<value_t<T>, Space> allgather(const tensor_view<T, Space>& input,
                                                    const allgather_options& options = {}) {
    return run(detail::calls::make<kind::allgather>(as::input(input), options),
               detail::tensor_output<value_t<T>, Space>());
  }

  /// Starts an allgather(). Leave `input` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] basic_request<tensor<value_t<T>, Space>> allgather_async(
      const tensor_view<T, Space>& input, const allgather_options& options = {}) {
    return start(detail::calls::make<kind::allgather>(as::input(input), options),
                 detail::tensor_output<value_t<T>, Space>());
  }

  /// Writes the rows of all ranks' inputs to `output`, which is a view or an allocator. The input
  /// may be this rank's rows of the output.
  template <class T, class Space, output_for<value_t<T>, Space> Output>
  void allgather(const tensor_view<T, Space>& input, Output output,
                 const allgather_options& options = {}) {
    run(detail::calls::make<kind::allgather>(as::input(input), options),
        detail::caller_output<tensor_view<value_t<T>, Space>, Output&>(output));
  }

  /// Starts an allgather() into `output`. Do not touch the tensors until the request has finished.
  template <class T, class Space, output_for<value_t<T>, Space> Output>
  [[nodiscard]] request allgather_async(const tensor_view<T, Space>& input, Output output,
                                        const allgather_options& options = {}) {
    return start(detail::calls::make<kind::allgather>(as::input(input), options),
                 detail::caller_output<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  // ---- Gather ----

  /// Returns, on rank `options.root`, what allgather() would. The other ranks' results have no
  /// rows.
  template <class T, class Space>
  [[nodiscard]] tensor<value_t<T>, Space> gather(const tensor_view<T, Space>& input,
                                                 const gather_options& options = {}) {
    return run(detail::calls::make<kind::gather>(as::input(input), options),
               detail::tensor_output<value_t<T>, Space>());
  }

  /// Starts a gather(). Leave `input` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] basic_request<tensor<value_t<T>, Space>> gather_async(
      const tensor_view<T, Space>& input, const gather_options& options = {}) {
    return start(detail::calls::make<kind::gather>(as::input(input), options),
                 detail::tensor_output<value_t<T>, Space>());
  }

  /// Writes the rows of all ranks' inputs to the root's `output`, which is a view or an allocator.
  /// The root's input may be its rows of the output. The other ranks' outputs are not used.
  template <class T, class Space, output_for<value_t<T>, Space> Output>
  void gather(const tensor_view<T, Space>& input, Output output,
              const gather_options& options = {}) {
    run(detail::calls::make<kind::gather>(as::input(input), options),
        detail::caller_output<tensor_view<value_t<T>, Space>, Output&>(output));
  }

  /// Starts a gather() into `output`. Do not touch the tensors until the request has finished.
  template <class T, class Space, output_for<value_t<T>, Space> Output>
  [[nodiscard]] request gather_async(const tensor_view<T, Space>& input, Output output,
                                     const gather_options& options = {}) {
    return start(detail::calls::make<kind::gather>(as::input(input), options),
                 detail::caller_output<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  // ---- Scatter ----

  /// Sends `options.splits[r]` consecutive rows of the root's `input` to each rank r, and returns
  /// this rank's rows. Without splits, the rows must divide evenly.
  ///
  /// The other ranks learn the shape from the root. Of their inputs, only the element type and the
  /// memory space count, so they may pass an empty view.
  template <class T, class Space>
  [[nodiscard]] tensor<value_t<T>, Space> scatter(const tensor_view<T, Space>& input,
                                                  const scatter_options& options = {}) {
    return run(detail::calls::scatter_call(as::input(input), options, rank()).get(),
               detail::tensor_output<value_t<T>, Space>());
  }

  /// Starts a scatter(). Leave the root's `input` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] basic_request<tensor<value_t<T>, Space>> scatter_async(
      const tensor_view<T, Space>& input, const scatter_options& options = {}) {
    return start(detail::calls::scatter_call(as::input(input), options, rank()).get(),
                 detail::tensor_output<value_t<T>, Space>());
  }

  /// Writes this rank's rows of the root's `input` to `output`, which is a view or an allocator.
  /// The root's output may be those same rows of its input.
  template <class T, class Space, output_for<value_t<T>, Space> Output>
  void scatter(const tensor_view<T, Space>& input, Output output,
               const scatter_options& options = {}) {
    run(detail::calls::scatter_call(as::input(input), options, rank()).get(),
        detail::caller_output<tensor_view<value_t<T>, Space>, Output&>(output));
  }

  /// Starts a scatter() into `output`. Do not touch the tensors until the request has finished.
  template <class T, class Space, output_for<value_t<T>, Space> Output>
  [[nodiscard]] request scatter_async(const tensor_view<T, Space>& input, Output output,
                                      const scatter_options& options = {}) {
    return start(detail::calls::scatter_call(as::input(input), options, rank()).get(),
                 detail::caller_output<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  // ---- Alltoall ----

  /// Sends `options.splits[r]` consecutive rows of `input` to each rank r. Without splits, the rows
  /// must divide evenly. Returns the received rows in rank order, and how many each rank sent.
  /// `options` is an alltoall_options, or a braced list whose splits may have any integer type.
  template <class T, class Space,
            detail::calls::options_of_alltoall Options = detail::calls::braced_alltoall_options>
  [[nodiscard]] alltoall_result<value_t<T>, Space> alltoall(const tensor_view<T, Space>& input,
                                                            const Options& options = {}) {
    return run(detail::calls::make_alltoall<Options>(as::input(input), options),
               detail::alltoall_output<value_t<T>, Space>());
  }

  /// Starts an alltoall(). Leave `input` alone until the request has finished.
  template <class T, class Space,
            detail::calls::options_of_alltoall Options = detail::calls::braced_alltoall_options>
  [[nodiscard]] basic_request<alltoall_result<value_t<T>, Space>> alltoall_async(
      const tensor_view<T, Space>& input, const Options& options = {}) {
    return start(detail::calls::make_alltoall<Options>(as::input(input), options),
                 detail::alltoall_output<value_t<T>, Space>());
  }

  /// Writes the received rows to `output`, which is a view or an allocator and must not overlap
  /// `input`. Returns how many rows each rank sent. The output may have more rows than arrive, and
  /// the others stay as they are.
  template <class T, class Space, output_for<value_t<T>, Space> Output,
            detail::calls::options_of_alltoall Options = detail::calls::braced_alltoall_options>
  std::vector<std::size_t> alltoall(const tensor_view<T, Space>& input, Output output,
                                    const Options& options = {}) {
    return run(detail::calls::make_alltoall<Options>(as::input(input), options),
               detail::splits_output<tensor_view<value_t<T>, Space>, Output&>(output));
  }

  /// Starts an alltoall() into `output`. Do not touch the tensors until the request has finished.
  template <class T, class Space, output_for<value_t<T>, Space> Output,
            detail::calls::options_of_alltoall Options = detail::calls::braced_alltoall_options>
  [[nodiscard]] basic_request<std::vector<std::size_t>> alltoall_async(
      const tensor_view<T, Space>& input, Output output, const Options& options = {}) {
    return start(detail::calls::make_alltoall<Options>(as::input(input), options),
                 detail::splits_output<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  // ---- Grouped calls, which take several tensors as one call ----

  /// Does an allreduce() in place of several tensors of any types, as one call with one name. Ranks
  /// match the tensors by their position in the group. The tensors must not overlap each other.
  void grouped_allreduce(const view_group& tensors, const allreduce_options& options = {}) {
    run(detail::calls::in_place<kind::allreduce>(list_of(tensors), options));
  }

  /// Starts a grouped_allreduce() in place. Leave the tensors alone until the request has finished.
  [[nodiscard]] request grouped_allreduce_async(const view_group& tensors,
                                                const allreduce_options& options = {}) {
    return start(detail::calls::in_place<kind::allreduce>(list_of(tensors), options));
  }

  /// Does an allreduce() of each input into the output at the same position, as one call.
  void grouped_allreduce(const const_view_group& inputs, const view_group& outputs,
                         const allreduce_options& options = {}) {
    run(detail::calls::grouped_reduction_into<kind::allreduce>(inputs, outputs, options));
  }

  /// Starts a grouped_allreduce() into `outputs`. Do not touch the tensors until the request has
  /// finished.
  [[nodiscard]] request grouped_allreduce_async(const const_view_group& inputs,
                                                const view_group& outputs,
                                                const allreduce_options& options = {}) {
    return start(detail::calls::grouped_reduction_into<kind::allreduce>(inputs, outputs, options));
  }

  /// Does an allgather() of each input as one call, and returns the results in the same order.
  [[nodiscard]] std::vector<any_tensor> grouped_allgather(const const_view_group& inputs,
                                                          const allgather_options& options = {}) {
    return run(detail::calls::make<kind::allgather>(list_of(inputs), options),
               detail::group_output());
  }

  /// Starts a grouped_allgather(). Leave the inputs alone until the request has finished.
  [[nodiscard]] basic_request<std::vector<any_tensor>> grouped_allgather_async(
      const const_view_group& inputs, const allgather_options& options = {}) {
    return start(detail::calls::make<kind::allgather>(list_of(inputs), options),
                 detail::group_output());
  }

  /// Does an allgather() of each input as one call, into the views that `allocator` returns.
  template <group_allocator Allocator>
  void grouped_allgather(const const_view_group& inputs, Allocator allocator,
                         const allgather_options& options = {}) {
    run(detail::calls::make<kind::allgather>(list_of(inputs), options),
        detail::caller_group_output(std::move(allocator)));
  }

  /// Starts a grouped_allgather() into the views that `allocator` returns.
  template <group_allocator Allocator>
  [[nodiscard]] request grouped_allgather_async(const const_view_group& inputs, Allocator allocator,
                                                const allgather_options& options = {}) {
    return start(detail::calls::make<kind::allgather>(list_of(inputs), options),
                 detail::caller_group_output(std::move(allocator)));
  }

  /// Does a reducescatter() of each input as one call, and returns the results in the same order.
  [[nodiscard]] std::vector<any_tensor> grouped_reducescatter(
      const const_view_group& inputs, const reducescatter_options& options = {}) {
    return run(detail::calls::make<kind::reducescatter>(list_of(inputs), options),
               detail::group_output());
  }

  /// Starts a grouped_reducescatter(). Leave the inputs alone until the request has finished.
  [[nodiscard]] basic_request<std::vector<any_tensor>> grouped_reducescatter_async(
      const const_view_group& inputs, const reducescatter_options& options = {}) {
    return start(detail::calls::make<kind::reducescatter>(list_of(inputs), options),
                 detail::group_output());
  }

  /// Does a reducescatter() of each input as one call, into the views that `allocator` returns.
  template <group_allocator Allocator>
  void grouped_reducescatter(const const_view_group& inputs, Allocator allocator,
                             const reducescatter_options& options = {}) {
    run(detail::calls::make<kind::reducescatter>(list_of(inputs), options),
        detail::caller_group_output(std::move(allocator)));
  }

  /// Starts a grouped_reducescatter() into the views that `allocator` returns.
  template <group_allocator Allocator>
  [[nodiscard]] request grouped_reducescatter_async(const const_view_group& inputs,
                                                    Allocator allocator,
                                                    const reducescatter_options& options = {}) {
    return start(detail::calls::make<kind::reducescatter>(list_of(inputs), options),
                 detail::caller_group_output(std::move(allocator)));
  }

  /// Does a reducescatter() of each input into the output at the same position, as one call. It is
  /// a template only so that `{}` as the second argument means the options.
  template <class = void>
  void grouped_reducescatter(const const_view_group& inputs, const view_group& outputs,
                             const reducescatter_options& options = {}) {
    run(detail::calls::grouped_reduction_into<kind::reducescatter>(inputs, outputs, options));
  }

  /// Starts a grouped_reducescatter() into `outputs`. Do not touch the tensors until the request
  /// has finished.
  template <class = void>
  [[nodiscard]] request grouped_reducescatter_async(const const_view_group& inputs,
                                                    const view_group& outputs,
                                                    const reducescatter_options& options = {}) {
    return start(
        detail::calls::grouped_reduction_into<kind::reducescatter>(inputs, outputs, options));
  }

  // ---- Byte strings ----

  /// Returns the `bytes` of rank `options.root`. The other ranks need not know their length, and
  /// their own `bytes` are ignored.
  [[nodiscard]] std::string broadcast_bytes(std::string bytes,
                                            const broadcast_options& options = {}) {
    auto outputs = hold_bytes<kind::broadcast_bytes, std::string>(
        rank() == options.root ? std::move(bytes) : "", options);
    return run(detail::calls::make<kind::broadcast_bytes>(outputs.input(), options), outputs);
  }

  /// Starts a broadcast_bytes(). The request keeps the string.
  [[nodiscard]] basic_request<std::string> broadcast_bytes_async(
      std::string bytes, const broadcast_options& options = {}) {
    auto outputs = hold_bytes<kind::broadcast_bytes, std::string>(
        rank() == options.root ? std::move(bytes) : "", options);
    const detail::call call = detail::calls::make<kind::broadcast_bytes>(outputs.input(), options);
    return start(call, std::move(outputs));
  }

  /// Returns the `bytes` of each rank, in rank order. Their lengths may differ.
  [[nodiscard]] std::vector<std::string> allgather_bytes(std::string bytes,
                                                         const allgather_options& options = {}) {
    auto outputs =
        hold_bytes<kind::allgather_bytes, std::vector<std::string>>(std::move(bytes), options);
    return run(detail::calls::make<kind::allgather_bytes>(outputs.input(), options), outputs);
  }

  /// Starts an allgather_bytes(). The request keeps the string.
  [[nodiscard]] basic_request<std::vector<std::string>> allgather_bytes_async(
      std::string bytes, const allgather_options& options = {}) {
    auto outputs =
        hold_bytes<kind::allgather_bytes, std::vector<std::string>>(std::move(bytes), options);
    const detail::call call = detail::calls::make<kind::allgather_bytes>(outputs.input(), options);
    return start(call, std::move(outputs));
  }

  // ---- Messages. Only the two ranks call. Messages match by name, and then in order. ----

  /// Sends `tensor` to rank `peer`, and returns when the tensor may be reused. For a small tensor
  /// that is usually at once, but any send may have to wait for its receive.
  template <class T, class Space>
  void send(const tensor_view<T, Space>& tensor, int peer, const message_options& options = {}) {
    run(detail::calls::message<kind::send>(as::input(tensor), peer, options));
  }

  /// Starts a send(). Leave `tensor` alone until the request has finished.
  template <class T, class Space>
  [[nodiscard]] request send_async(const tensor_view<T, Space>& tensor, int peer,
                                   const message_options& options = {}) {
    return start(detail::calls::message<kind::send>(as::input(tensor), peer, options));
  }

  /// Fills `tensor` with a message from rank `peer`, which may be `any_rank`, and returns the
  /// sender. If the message has another type or shape, this discards it and throws mismatch_error.
  template <class T, class Space>
  int recv(const tensor_view<T, Space>& tensor, int peer, const message_options& options = {}) {
    return run(detail::calls::message<kind::recv>(as::in_place(tensor), peer, options, true),
               detail::sender_output());
  }

  /// Starts a recv() into `tensor`. Do not touch the tensor until the request has finished.
  template <class T, class Space>
  [[nodiscard]] basic_request<int> recv_async(const tensor_view<T, Space>& tensor, int peer,
                                              const message_options& options = {}) {
    return start(detail::calls::message<kind::recv>(as::in_place(tensor), peer, options, true),
                 detail::sender_output());
  }

  /// Receives a message of any shape into the view that `allocator` returns. Returns the sender.
  template <message_allocator Allocator>
  int recv(Allocator allocator, int peer, const message_options& options = {}) {
    const typename detail::allocated_message<Allocator>::view_type model;
    return run(detail::calls::message<kind::recv>(as::in_place(model), peer, options),
               detail::allocated_message(std::move(allocator)));
  }

  /// Starts a recv() into the view that `allocator` returns.
  template <message_allocator Allocator>
  [[nodiscard]] basic_request<int> recv_async(Allocator allocator, int peer,
                                              const message_options& options = {}) {
    const typename detail::allocated_message<Allocator>::view_type model;
    return start(detail::calls::message<kind::recv>(as::in_place(model), peer, options),
                 detail::allocated_message(std::move(allocator)));
  }

  /// Receives a message of `T`s, of any shape, into a new tensor.
  template <class T, class Space = host_space>
  [[nodiscard]] recv_result<tensor<T, Space>> recv(int peer, const message_options& options = {}) {
    const tensor_view<T, Space> model;
    return run(detail::calls::message<kind::recv>(as::in_place(model), peer, options),
               detail::owned_message_output<T, Space>());
  }

  /// Starts a recv() of `T`s into a new tensor.
  template <class T, class Space = host_space>
  [[nodiscard]] basic_request<recv_result<tensor<T, Space>>> recv_async(
      int peer, const message_options& options = {}) {
    const tensor_view<T, Space> model;
    return start(detail::calls::message<kind::recv>(as::in_place(model), peer, options),
                 detail::owned_message_output<T, Space>());
  }

  /// Receives a message of any type and shape into a new tensor in host memory.
  [[nodiscard]] recv_result<any_tensor> recv(int peer, const message_options& options = {}) {
    return run(detail::calls::message<kind::recv>({}, peer, options),
               detail::owned_message_output<void, any_space>());
  }

  /// Starts a recv() of any type into a new tensor.
  [[nodiscard]] basic_request<recv_result<any_tensor>> recv_async(
      int peer, const message_options& options = {}) {
    return start(detail::calls::message<kind::recv>({}, peer, options),
                 detail::owned_message_output<void, any_space>());
  }

  // ---- Synchronisation ----

  /// Returns when every rank that has not joined has called it. It does not wait for other
  /// requests.
  void barrier(const call_options& options = {}) {
    run(detail::calls::make<kind::barrier>({}, options));
  }

  /// Starts a barrier().
  [[nodiscard]] request barrier_async(const call_options& options = {}) {
    return start(detail::calls::make<kind::barrier>({}, options));
  }

  /// Says that this rank has run out of data, and blocks until all ranks have joined. Meanwhile the
  /// other ranks' collectives go on without this one. Returns the last rank to join.
  int join() {
    return run(detail::calls::join<detail::can_cross_network<Backend>>(), detail::join_output());
  }

  /// Starts a join(). Calls that are made after it wait until all ranks have joined.
  [[nodiscard]] basic_request<int> join_async() {
    return start(detail::calls::join<detail::can_cross_network<Backend>>(), detail::join_output());
  }

  // ---- Set-up calls. Every rank makes them, and they are matched like any other call. ----

  /// Allocates `bytes` on each rank, where shared memory and CUDA IPC can reduce tensors without a
  /// copy. All ranks must ask for the same size. Throws resource_error on all ranks if any of them
  /// cannot allocate it.
  template <class Space = space>
  [[nodiscard]] fusion_buffer<Space> make_fusion_buffer(std::size_t bytes,
                                                        const call_options& options = {}) {
    static_assert(detail::serves<Backend, Space>,
                  "hvcore: this backend cannot use that memory space");
    const auto allocate_on_host = [&] { return transport().allocate(bytes); };
    return {
        detail::engine_api::make_fusion_buffer(engine(), options.name.view(), bytes,
                                               detail::is_device_space<Space>, allocate_on_host),
        bytes};
  }

  /// Gives the ranks with the same `color` a communicator of their own, as MPI_Comm_split does.
  /// They are ordered by `key`, and then by rank. A rank with a negative color gets an empty
  /// communicator.
  [[nodiscard]] communicator split(int color, int key = 0, const call_options& options = {})
    requires splitting_backend<Backend>
  {
    return make_child([&](detail::engine_api::backend_splitter splitter) {
      return detail::engine_api::split(engine(), options.name.view(), color, key, splitter);
    });
  }

  /// Gives `ranks` a communicator of their own, in which they are in ascending order. Every rank
  /// must pass the same set of ranks, which need not be sorted. A rank that is not listed gets an
  /// empty communicator.
  [[nodiscard]] communicator subgroup(std::vector<int> ranks, const call_options& options = {})
    requires splitting_backend<Backend>
  {
    return make_child([&](detail::engine_api::backend_splitter splitter) {
      return detail::engine_api::subgroup(engine(), options.name.view(), std::move(ranks),
                                          splitter);
    });
  }

  /// Starts to write a timeline of all ranks and their subgroups to `path`, in Chrome's trace
  /// format. It replaces the file, and throws resource_error on all ranks if any of them cannot
  /// write it.
  void start_timeline(const std::string& path, const call_options& options = {}) {
    detail::engine_api::start_timeline(engine(), options.name.view(), path);
  }

  /// Stops the timeline. The file is complete when this returns.
  void stop_timeline(const call_options& options = {}) {
    detail::engine_api::stop_timeline(engine(), options.name.view());
  }

  // ---- Recovery ----

  /// Whether shrink() can work. It cannot under MPI, whose launcher ends a job that has lost a
  /// rank.
  [[nodiscard]] bool can_shrink() const {
    if (engine_ && group().gpu != nullptr && !group().gpu->cancels_work()) {
      return false;
    }
    if constexpr (requires { backend().can_shrink(); }) {
      return shrinking_backend<Backend> && backend().can_shrink();
    } else {
      return shrinking_backend<Backend>;
    }
  }

  /// Recovers from the loss of ranks. It ends this communicator, and returns a new one that
  /// consists of the ranks that call shrink() too, in their old order.
  ///
  /// It waits up to config::start_timeout for ranks that are alive but have not called it. A rank
  /// that calls it later than that gets a timeout_error. Throws usage_error unless can_shrink().
  [[nodiscard]] communicator shrink(const shrink_options& options = {})
    requires shrinking_backend<Backend>
  {
    if (!can_shrink()) {
      detail::raise<usage_error>({"this backend cannot go on after it has lost a rank"});
    }
    detail::engine_api::end_for_recovery(engine());
    communicator next = regroup(options);
    next.confirm_new_ranks();
    return next;
  }

 private:
  friend class detail::replacement_rank;
  friend class detail::resizer<Backend>;
  friend struct detail::binding_access;
  friend struct detail::test_access;

  explicit communicator(std::nullptr_t) {}

  communicator(Backend chosen, const config& settings, detail::group_origin origin)
      : engine_(
            detail::engine_api::connect(std::unique_ptr<detail::transport>(
                                            new detail::transport_for<Backend>(std::move(chosen))),
                                        settings, std::move(origin))) {}

  [[nodiscard]] detail::engine& engine() const {
    if (!engine_) {
      detail::raise<usage_error>(
          {"the communicator is empty: it has been moved from, or this rank ",
           "is not in the subgroup"});
    }
    return *engine_;
  }

  [[nodiscard]] const detail::group_info& group() const {
    return detail::engine_api::group(engine());
  }

  [[nodiscard]] detail::transport_for<Backend>& transport() const {
    return static_cast<detail::transport_for<Backend>&>(*group().backend);
  }

  void run(const detail::call& call) { detail::engine_api::run(engine(), call); }

  template <class Outputs>
  typename std::remove_reference_t<Outputs>::result_type run(detail::call&& call,
                                                             Outputs&& outputs) {
    call.result = &outputs;
    run(call);
    if (outputs.thrown) {
      std::rethrow_exception(outputs.thrown);
    }
    return outputs.take();
  }

  request start(const detail::call& call) {
    static_cast<void>(engine());  // It throws if the communicator is empty.
    return {engine_, call, {}};
  }

  template <class Outputs>
  basic_request<typename Outputs::result_type> start(detail::call call, Outputs outputs) {
    static_cast<void>(engine());  // It throws if the communicator is empty.
    std::unique_ptr<detail::output_allocator> kept;
    try {
      kept.reset(new Outputs(std::move(outputs)));  // NOLINT(*-make-unique): that compiles slowly.
    } catch (...) {
      detail::engine_api::fail_submission(engine(), call);
    }
    call.result = kept.get();
    return {engine_, call, std::move(kept)};
  }

  template <kind Kind, class Result, class Options>
  detail::bytes_output<Result> hold_bytes(std::string bytes, const Options& options) try {
    return detail::bytes_output<Result>(std::move(bytes));
  } catch (...) {
    detail::engine_api::fail_submission(engine(), detail::calls::make<Kind>({}, options));
  }

  /// `make_call(splitter)` makes the set-up call, and returns the members of this rank's new group.
  template <class MakeCall>
  communicator make_child(MakeCall make_call) {
    std::unique_ptr<Backend> part;
    std::vector<int> members = make_call([&](std::span<const int> ranks) {
      part = std::make_unique<Backend>(transport().wrapped().split(ranks));
    });
    if (members.empty()) {
      return communicator(nullptr);
    }
    return connect_child(std::move(*part), std::move(members));
  }

  communicator connect_child(Backend part, std::vector<int> members) {
    return {std::move(part), settings(),
            detail::engine_api::origin_of_child(engine(), std::move(members), true)};
  }

  HVCORE_OUT_OF_LINE communicator regroup(const shrink_options& options)
    requires shrinking_backend<Backend>
  {
    const auto connect = [&](const std::vector<int>& ranks) { return connect_survivors(ranks); };
    return detail::regroup_survivors(transport().wrapped(), options, watchdog(settings()), connect);
  }

  /// Connects the ranks of the last decision in a recovery, whose old numbers are `members`.
  communicator connect_survivors(const std::vector<int>& members)
    requires shrinking_backend<Backend>
  {
    Backend next = transport().wrapped().regroup(watchdog(settings()));
    detail::group_origin origin = detail::engine_api::origin_of_child(engine(), members, false);
    if (std::vector<int> all = detail::launcher_indices<Backend>::of(next); !all.empty()) {
      origin.root_ranks = std::move(all);
    }
    return communicator(std::move(next), settings(), std::move(origin));
  }

  /// Tells any ranks that had no vote on this communicator that the others have kept it.
  void confirm_new_ranks() {
    if (static_cast<std::size_t>(size()) > parent_ranks().size()) {
      try {
        detail::engine_api::admit_replacements(engine());
      } catch (const error&) {  // NOLINT(bugprone-empty-catch): the next call throws the same.
      }
    }
  }

  std::shared_ptr<detail::engine> engine_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace hvcore
