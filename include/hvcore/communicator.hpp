#pragma once

#include <algorithm>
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
#include <hvcore/engine/timeline/start.hpp>
#include <hvcore/front/arguments.hpp>
#include <hvcore/front/calls.hpp>
#include <hvcore/front/membership.hpp>
#include <hvcore/front/recovery.hpp>
#include <hvcore/front/sources.hpp>
#include <hvcore/front/sparse.hpp>
#include <hvcore/fusion_buffer.hpp>
#include <hvcore/request.hpp>
#include <hvcore/support/out_of_sight.hpp>
#include <hvcore/support/owned.hpp>

namespace hvcore {

/// One rank's end of a group. Move-only. Any thread may call it, and several at once.
///
/// Ranks match calls by name, in whatever order they make them; unnamed calls match by their order
/// among unnamed calls. Each collective blocks, and has an `_async` form that returns a request.
/// docs/api.md has the details.
template <backend Backend>
class communicator {
  template <class T>
  using value_t = std::remove_cv_t<T>;
  using as = detail::arguments<Backend>;

 public:
  using backend_type = Backend;

  /// Where fusion buffers are unless one asks otherwise. Tensors in host_space always work.
  using space = std::conditional_t<detail::device_backend<Backend>, cuda_space, host_space>;

  /// Connects to the other ranks, all of which must construct theirs.
  communicator()
    requires std::default_initializable<Backend>
      : communicator(Backend()) {}

  explicit communicator(const config& settings)
    requires std::default_initializable<Backend>
      : communicator(Backend(), settings) {}

  explicit communicator(Backend chosen, const config& settings = {})
      : communicator(std::move(chosen), settings, {}) {
    if (!settings.timeline.empty()) {
      start_timeline(settings.timeline);
    }
  }

  communicator(communicator&& other) noexcept = default;

  communicator& operator=(communicator&& other) noexcept {
    communicator previous(std::move(other));
    engine_.swap(previous.engine_);
    return *this;
  }

  /// As shutdown(). It does not wait for the other ranks.
  ~communicator() {
    shutdown(std::uncaught_exceptions() != 0 ? "an exception was propagating" : "");
  }

  /// False after a move, and for the result of a split() or subgroup() that left this rank out.
  explicit operator bool() const { return engine_ != nullptr; }

  [[nodiscard]] int rank() const { return engine().place().rank; }
  [[nodiscard]] int size() const { return engine().place().size; }
  [[nodiscard]] int local_rank() const { return engine().place().local_rank; }
  [[nodiscard]] int local_size() const { return engine().place().local_size; }
  [[nodiscard]] int cross_rank() const { return engine().place().cross_rank; }
  [[nodiscard]] int cross_size() const { return engine().place().cross_size; }

  /// For the result of split(), subgroup() or shrink(): what each rank was in the communicator that
  /// it came from. Ranks that replace lost ones are not listed, and have an empty list themselves.
  [[nodiscard]] std::span<const int> parent_ranks() const {
    return engine().trace().ancestry().parent_ranks;
  }

  /// Whether this communicator is the first of a process that spawn() started for a lost rank.
  [[nodiscard]] bool is_replacement() const { return engine().trace().ancestry().is_replacement; }

  /// The CUDA device that this rank's tensors in cuda_space must be on.
  [[nodiscard]] int device() const
    requires detail::device_backend<Backend>
  {
    return engine().gpu()->ordinal();
  }

  /// Waits for all that wait(stream) has left on the GPU, and throws if any of it failed.
  void synchronize()
    requires detail::device_backend<Backend>
  {
    engine().wait(engine().gpu()->last_batch(), nullptr);
  }

  [[nodiscard]] const Backend& backend() const { return link().wrapped(); }
  [[nodiscard]] const config& settings() const { return engine().settings(); }
  [[nodiscard]] statistics stats() const { return engine().stats(); }

  /// `stem` and a number that this communicator has not given before. Ranks that ask in the same
  /// order get the same names, so that parts of a program can name their calls apart.
  [[nodiscard]] std::string unique_name(std::string_view stem) {
    return detail::concat({stem, engine().next_serial_number()}).str();
  }

  /// Ends the communicator: pending and later calls throw usage_error here, and a rank that needs
  /// this one gets a peer_error with the `reason`. Safe while other threads are making calls.
  void shutdown(std::string_view reason = {}) noexcept {
    if (engine_) {
      detail::out_of_sight([&] { engine_->shut_down(reason); });
    }
  }

  // ---- allreduce: every rank gets the reduction of all ranks' tensors ----

  template <class T, class Space>
  void allreduce(const tensor_view<T, Space>& tensor, const allreduce_options& options = {}) {
    run(detail::calls::allreduce(as::reduced_in_place(tensor), options));
  }

  template <class T, class Space>
  [[nodiscard]] request allreduce_async(const tensor_view<T, Space>& tensor,
                                        const allreduce_options& options = {}) {
    return start(detail::calls::allreduce(as::reduced_in_place(tensor), options));
  }

  template <class In, class InSpace, class Out, class OutSpace>
  void allreduce(const tensor_view<In, InSpace>& input, const tensor_view<Out, OutSpace>& output,
                 const allreduce_options& options = {}) {
    run(detail::calls::into(as::output_for(input, output),
                            detail::calls::allreduce(as::reduced_input(input), options)));
  }

  template <class In, class InSpace, class Out, class OutSpace>
  [[nodiscard]] request allreduce_async(const tensor_view<In, InSpace>& input,
                                        const tensor_view<Out, OutSpace>& output,
                                        const allreduce_options& options = {}) {
    return start(detail::calls::into(as::output_for(input, output),
                                     detail::calls::allreduce(as::reduced_input(input), options)));
  }

  // ---- reduce: only the root gets it; the other ranks' tensors and outputs are left alone ----

  template <class T, class Space>
  void reduce(const tensor_view<T, Space>& tensor, const reduce_options& options = {}) {
    run(detail::calls::reduce(as::reduced_in_place(tensor), options));
  }

  template <class T, class Space>
  [[nodiscard]] request reduce_async(const tensor_view<T, Space>& tensor,
                                     const reduce_options& options = {}) {
    return start(detail::calls::reduce(as::reduced_in_place(tensor), options));
  }

  template <class In, class InSpace, class Out, class OutSpace>
  void reduce(const tensor_view<In, InSpace>& input, const tensor_view<Out, OutSpace>& output,
              const reduce_options& options = {}) {
    run(detail::calls::into(as::output_for(input, output),
                            detail::calls::reduce(as::reduced_input(input), options)));
  }

  template <class In, class InSpace, class Out, class OutSpace>
  [[nodiscard]] request reduce_async(const tensor_view<In, InSpace>& input,
                                     const tensor_view<Out, OutSpace>& output,
                                     const reduce_options& options = {}) {
    return start(detail::calls::into(as::output_for(input, output),
                                     detail::calls::reduce(as::reduced_input(input), options)));
  }

  // ---- reducescatter: each rank gets the rows of it that shard_rows() gives ----

  template <class T, class Space>
  [[nodiscard]] tensor<value_t<T>, Space> reducescatter(const tensor_view<T, Space>& input,
                                                        const reducescatter_options& options = {}) {
    return run(detail::calls::reducescatter(as::reduced_input(input), options),
               detail::tensor_source<value_t<T>, Space>());
  }

  template <class T, class Space>
  [[nodiscard]] basic_request<tensor<value_t<T>, Space>> reducescatter_async(
      const tensor_view<T, Space>& input, const reducescatter_options& options = {}) {
    return start(detail::calls::reducescatter(as::reduced_input(input), options),
                 detail::tensor_source<value_t<T>, Space>());
  }

  template <class T, class Space, output_for<value_t<T>, Space> Output>
  void reducescatter(const tensor_view<T, Space>& input, Output output,
                     const reducescatter_options& options = {}) {
    run(detail::calls::reducescatter(as::reduced_input(input), options),
        detail::output_source<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  template <class T, class Space, output_for<value_t<T>, Space> Output>
  [[nodiscard]] request reducescatter_async(const tensor_view<T, Space>& input, Output output,
                                            const reducescatter_options& options = {}) {
    return start(detail::calls::reducescatter(as::reduced_input(input), options),
                 detail::output_source<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  // ---- broadcast: every rank gets the root's tensor ----

  template <class T, class Space>
  void broadcast(const tensor_view<T, Space>& tensor, const broadcast_options& options = {}) {
    run(detail::calls::broadcast(as::in_place(tensor), options));
  }

  template <class T, class Space>
  [[nodiscard]] request broadcast_async(const tensor_view<T, Space>& tensor,
                                        const broadcast_options& options = {}) {
    return start(detail::calls::broadcast(as::in_place(tensor), options));
  }

  // ---- allgather: every rank gets all ranks' rows, in rank order; their numbers may differ ----

  template <class T, class Space>
  [[nodiscard]] tensor<value_t<T>, Space> allgather(const tensor_view<T, Space>& input,
                                                    const allgather_options& options = {}) {
    return run(detail::calls::allgather(as::input(input), options),
               detail::tensor_source<value_t<T>, Space>());
  }

  template <class T, class Space>
  [[nodiscard]] basic_request<tensor<value_t<T>, Space>> allgather_async(
      const tensor_view<T, Space>& input, const allgather_options& options = {}) {
    return start(detail::calls::allgather(as::input(input), options),
                 detail::tensor_source<value_t<T>, Space>());
  }

  template <class T, class Space, output_for<value_t<T>, Space> Output>
  void allgather(const tensor_view<T, Space>& input, Output output,
                 const allgather_options& options = {}) {
    run(detail::calls::allgather(as::input(input), options),
        detail::output_source<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  template <class T, class Space, output_for<value_t<T>, Space> Output>
  [[nodiscard]] request allgather_async(const tensor_view<T, Space>& input, Output output,
                                        const allgather_options& options = {}) {
    return start(detail::calls::allgather(as::input(input), options),
                 detail::output_source<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  // ---- alltoall: each rank sends consecutive rows to each rank ----

  template <class T, class Space>
  [[nodiscard]] alltoall_result<value_t<T>, Space> alltoall(const tensor_view<T, Space>& input,
                                                            const alltoall_options& options = {}) {
    return run(detail::calls::alltoall(as::input(input), options),
               detail::alltoall_source<value_t<T>, Space>());
  }

  template <class T, class Space>
  [[nodiscard]] basic_request<alltoall_result<value_t<T>, Space>> alltoall_async(
      const tensor_view<T, Space>& input, const alltoall_options& options = {}) {
    return start(detail::calls::alltoall(as::input(input), options),
                 detail::alltoall_source<value_t<T>, Space>());
  }

  /// Returns how many rows came from each rank.
  template <class T, class Space, output_for<value_t<T>, Space> Output>
  std::vector<std::size_t> alltoall(const tensor_view<T, Space>& input, Output output,
                                    const alltoall_options& options = {}) {
    return run(detail::calls::alltoall(as::input(input), options),
               detail::splits_source<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  template <class T, class Space, output_for<value_t<T>, Space> Output>
  [[nodiscard]] basic_request<std::vector<std::size_t>> alltoall_async(
      const tensor_view<T, Space>& input, Output output, const alltoall_options& options = {}) {
    return start(detail::calls::alltoall(as::input(input), options),
                 detail::splits_source<tensor_view<value_t<T>, Space>, Output>(std::move(output)));
  }

  // ---- Groups: tensors of any types under one name, matched together and by position ----

  void grouped_allreduce(const view_group& tensors, const allreduce_options& options = {}) {
    run(detail::calls::allreduce(list_of(tensors), options));
  }

  [[nodiscard]] request grouped_allreduce_async(const view_group& tensors,
                                                const allreduce_options& options = {}) {
    return start(detail::calls::allreduce(list_of(tensors), options));
  }

  void grouped_allreduce(const const_view_group& inputs, const view_group& outputs,
                         const allreduce_options& options = {}) {
    run(detail::calls::into(list_of(outputs), detail::calls::allreduce(list_of(inputs), options)));
  }

  [[nodiscard]] request grouped_allreduce_async(const const_view_group& inputs,
                                                const view_group& outputs,
                                                const allreduce_options& options = {}) {
    return start(
        detail::calls::into(list_of(outputs), detail::calls::allreduce(list_of(inputs), options)));
  }

  [[nodiscard]] std::vector<any_tensor> grouped_allgather(const const_view_group& inputs,
                                                          const allgather_options& options = {}) {
    return run(detail::calls::allgather(list_of(inputs), options), detail::group_source());
  }

  [[nodiscard]] basic_request<std::vector<any_tensor>> grouped_allgather_async(
      const const_view_group& inputs, const allgather_options& options = {}) {
    return start(detail::calls::allgather(list_of(inputs), options), detail::group_source());
  }

  template <group_allocator Allocator>
  void grouped_allgather(const const_view_group& inputs, Allocator allocator,
                         const allgather_options& options = {}) {
    run(detail::calls::allgather(list_of(inputs), options),
        detail::group_allocator_source(std::move(allocator)));
  }

  template <group_allocator Allocator>
  [[nodiscard]] request grouped_allgather_async(const const_view_group& inputs, Allocator allocator,
                                                const allgather_options& options = {}) {
    return start(detail::calls::allgather(list_of(inputs), options),
                 detail::group_allocator_source(std::move(allocator)));
  }

  [[nodiscard]] std::vector<any_tensor> grouped_reducescatter(
      const const_view_group& inputs, const reducescatter_options& options = {}) {
    return run(detail::calls::reducescatter(list_of(inputs), options), detail::group_source());
  }

  [[nodiscard]] basic_request<std::vector<any_tensor>> grouped_reducescatter_async(
      const const_view_group& inputs, const reducescatter_options& options = {}) {
    return start(detail::calls::reducescatter(list_of(inputs), options), detail::group_source());
  }

  template <group_allocator Allocator>
  void grouped_reducescatter(const const_view_group& inputs, Allocator allocator,
                             const reducescatter_options& options = {}) {
    run(detail::calls::reducescatter(list_of(inputs), options),
        detail::group_allocator_source(std::move(allocator)));
  }

  template <group_allocator Allocator>
  [[nodiscard]] request grouped_reducescatter_async(const const_view_group& inputs,
                                                    Allocator allocator,
                                                    const reducescatter_options& options = {}) {
    return start(detail::calls::reducescatter(list_of(inputs), options),
                 detail::group_allocator_source(std::move(allocator)));
  }

  // ---- sparse_allreduce: the sum or average of tensors of which each rank has a few rows ----

  template <std::integral Index, class T, class Space>
  [[nodiscard]] sparse_rows<value_t<Index>, value_t<T>, Space> sparse_allreduce(
      const tensor_view<Index, Space>& indices, const tensor_view<T, Space>& rows,
      const sparse_allreduce_options& options = {}) {
    return run(detail::sparse_call(as::input(indices), as::reduced_input(rows), options).get(),
               detail::sparse_source<value_t<Index>, value_t<T>, Space>(options));
  }

  template <std::integral Index, class T, class Space>
  [[nodiscard]] basic_request<sparse_rows<value_t<Index>, value_t<T>, Space>>
  sparse_allreduce_async(const tensor_view<Index, Space>& indices,
                         const tensor_view<T, Space>& rows,
                         const sparse_allreduce_options& options = {}) {
    return start(detail::sparse_call(as::input(indices), as::reduced_input(rows), options).get(),
                 detail::sparse_source<value_t<Index>, value_t<T>, Space>(options));
  }

  // ---- Byte strings, whose lengths only their senders know ----

  /// Returns the root's `bytes`.
  [[nodiscard]] std::string broadcast_bytes(std::string bytes,
                                            const broadcast_options& options = {}) {
    detail::bytes_source<std::string> source(rank() == options.root ? std::move(bytes) : "");
    const detail::call call = detail::calls::broadcast_bytes(source.input(), options);
    return run(call, std::move(source));
  }

  [[nodiscard]] basic_request<std::string> broadcast_bytes_async(
      std::string bytes, const broadcast_options& options = {}) {
    detail::bytes_source<std::string> source(rank() == options.root ? std::move(bytes) : "");
    const detail::call call = detail::calls::broadcast_bytes(source.input(), options);
    return start(call, std::move(source));
  }

  /// Returns each rank's `bytes`.
  [[nodiscard]] std::vector<std::string> allgather_bytes(std::string bytes,
                                                         const allgather_options& options = {}) {
    detail::bytes_source<std::vector<std::string>> source(std::move(bytes));
    const detail::call call = detail::calls::allgather_bytes(source.input(), options);
    return run(call, std::move(source));
  }

  [[nodiscard]] basic_request<std::vector<std::string>> allgather_bytes_async(
      std::string bytes, const allgather_options& options = {}) {
    detail::bytes_source<std::vector<std::string>> source(std::move(bytes));
    const detail::call call = detail::calls::allgather_bytes(source.input(), options);
    return start(call, std::move(source));
  }

  // ---- Synchronisation ----

  /// Returns when every rank that has not joined has called it. Other requests may still be
  /// pending.
  void barrier(const call_options& options = {}) {
    run(detail::calls::without_tensors(detail::collective::barrier, options));
  }

  [[nodiscard]] request barrier_async(const call_options& options = {}) {
    return start(detail::calls::without_tensors(detail::collective::barrier, options));
  }

  /// Says that this rank has run out of data. The others' collectives go on without it, until all
  /// ranks have joined. Returns the last rank to join.
  int join() { return run(detail::calls::join(), detail::join_source()); }

  [[nodiscard]] basic_request<int> join_async() {
    return start(detail::calls::join(), detail::join_source());
  }

  // ---- Set-up: collective, and matched like any other call ----

  /// Every rank asks for the same number of bytes. Throws resource_error if any cannot have them.
  template <class Space = space>
  [[nodiscard]] fusion_buffer<Space> make_fusion_buffer(std::size_t bytes,
                                                        const call_options& options = {}) {
    static_assert(detail::serves<Backend, Space>,
                  "hvcore: this backend cannot use that memory space");
    constexpr bool on_device = detail::is_device_space<Space>;
    auto block = std::make_shared<shared_block>();
    detail::text details;
    detail::write_property(details, "size", detail::concat({bytes}));
    detail::write_property(details, "its space", detail::space_name(on_device));
    set_up(detail::calls::without_tensors(detail::collective::make_fusion_buffer, options, details),
           [&](detail::transfer_context& context) {
             detail::succeed_or_fail_together(context, [&] {
               *block = on_device ? context.gpu->allocate_shared(bytes) : link().allocate(bytes);
             });
             engine_->add_fusion_buffer(block, bytes);
           });
    return {std::shared_ptr<std::byte>(block, block->memory.get()), bytes};
  }

  /// Ranks with the same `color` get a communicator of their own, in order of `key` and then of
  /// rank. A rank with a negative color gets an empty one.
  [[nodiscard]] communicator split(int color, int key = 0, const call_options& options = {})
    requires splitting_backend<Backend>
  {
    return make_child(detail::calls::without_tensors(detail::collective::split, options),
                      [&](detail::transfer_context& context) {
                        return detail::ranks_of_color(context, color, key);
                      });
  }

  /// Every rank passes the same ranks, in any order. Those get a communicator of their own, in
  /// ascending order, and the others an empty one.
  [[nodiscard]] communicator subgroup(std::vector<int> ranks, const call_options& options = {})
    requires splitting_backend<Backend>
  {
    detail::sort_ranks(ranks);
    const detail::text objection =
        detail::out_of_sight([&] { return detail::subgroup_objection(ranks, size()); });
    const detail::text details = objection.empty() ? detail::subgroup_details(ranks) : "";
    detail::call call =
        detail::calls::without_tensors(detail::collective::subgroup, options, details);
    call.objection = objection;
    return make_child(call, [&](const detail::transfer_context& context) {
      const bool is_member =
          std::binary_search(ranks.data(), ranks.data() + ranks.size(), context.rank);
      return is_member ? ranks : std::vector<int>();
    });
  }

  // ---- Recovery ----

  /// Whether shrink() can work: not where the launcher ends a job that has lost a rank, as MPI's.
  [[nodiscard]] bool can_shrink() const {
    if constexpr (requires { backend().can_shrink(); }) {
      return shrinking_backend<Backend> && backend().can_shrink();
    } else {
      return shrinking_backend<Backend>;
    }
  }

  /// Ends this communicator, if it has not ended, and returns one of the ranks that call this too,
  /// in their old order. It waits `start_timeout` for those that neither do nor have gone, and
  /// throws timeout_error on a rank that comes after that.
  [[nodiscard]] communicator shrink(const shrink_options& options = {})
    requires shrinking_backend<Backend>
  {
    if (!can_shrink()) {
      detail::raise<usage_error>({"this backend cannot go on after it has lost a rank"});
    }
    const auto connect = [&](Backend next, std::vector<int> members) {
      return descendant(std::move(next), std::move(members));
    };
    communicator next = detail::out_of_sight([&] {
      engine().end_for_recovery();
      return detail::regroup_survivors(link().wrapped(), options, watchdog(settings()), connect);
    });
    if (static_cast<std::size_t>(next.size()) > next.parent_ranks().size()) {
      detail::welcome_newcomers(next);
    }
    return next;
  }

  // ---- The timeline ----

  /// Starts to write a Chrome trace of every rank, subgroups included, replacing the file.
  /// Throws resource_error if any rank cannot write it.
  void start_timeline(const std::string& path, const call_options& options = {}) {
    detail::text details;
    detail::write_property(details, "path",
                           detail::out_of_sight([&] { return detail::in_quotes(path); }));
    set_up(detail::calls::without_tensors(detail::collective::start_timeline, options, details),
           [&](detail::transfer_context& context) {
             engine_->trace().flush(true);
             detail::start_trace(context, *engine_->trace().ancestry().file, path);
           });
  }

  /// The file is complete when this returns.
  void stop_timeline(const call_options& options = {}) {
    set_up(detail::calls::without_tensors(detail::collective::stop_timeline, options),
           [&](detail::transfer_context& context) {
             detail::succeed_or_fail_together(context, [&] {
               engine_->trace().flush(true);
               engine_->trace().ancestry().file->close();
             });
           });
  }

 private:
  friend class detail::newcomer;
  using transport = detail::transport_for<Backend>;

  explicit communicator(std::nullptr_t) {}

  communicator(Backend chosen, const config& settings, detail::lineage ancestry)
      : engine_(detail::out_of_sight([&] {
          detail::owned<detail::transport> link(new transport(std::move(chosen)));
          return detail::engine::create(std::move(link), settings, std::move(ancestry));
        })) {}

  [[nodiscard]] detail::engine& engine() const {
    if (!engine_) {
      detail::raise<usage_error>(
          {"the communicator is empty: it has been moved from, or this rank ",
           "is not in the subgroup"});
    }
    return *engine_;
  }

  [[nodiscard]] transport& link() const { return static_cast<transport&>(engine().link()); }

  void run(const detail::call& call) { engine().run(call); }

  template <class Source>
  typename Source::result_type run(detail::call call, Source source) {
    call.result = &source;
    engine().run(call);
    if (source.thrown) {
      std::rethrow_exception(source.thrown);
    }
    return source.take();
  }

  request start(const detail::call& call) {
    static_cast<void>(engine());
    return {engine_, call, {}};
  }

  template <class Source>
  basic_request<typename Source::result_type> start(detail::call call, Source source) {
    static_cast<void>(engine());
    detail::owned<detail::result_source<typename Source::result_type>> kept(
        new Source(std::move(source)));
    call.result = kept.get();
    return {engine_, call, std::move(kept)};
  }

  void set_up(const detail::call& call, detail::set_up_action action) {
    run(call, detail::action_source(action));
  }

  template <class FindMembers>
  communicator make_child(const detail::call& call, FindMembers find_members) {
    std::vector<int> members;
    detail::owned<Backend> part;
    set_up(call, [&](detail::transfer_context& context) {
      members = find_members(context);
      detail::succeed_or_fail_together(
          context, [&] { part = detail::owned(new Backend(link().wrapped().split(members))); });
    });
    if (!part || members.empty()) {
      return communicator(nullptr);
    }
    return descendant(std::move(*part), std::move(members));
  }

  communicator descendant(Backend part, std::vector<int> members) {
    const detail::lineage& ancestry = engine_->trace().ancestry();
    std::vector<int> roots = members;
    for (int& member : roots) {
      member = ancestry.root_rank(member);
    }
    return {std::move(part), settings(), {ancestry.file, std::move(roots), std::move(members)}};
  }

  std::shared_ptr<detail::engine> engine_;
};

}  // namespace hvcore
