// Turns Python's arguments into calls, and submits those to a communicator's engine.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <hvcore/detail/negotiation/descriptor.hpp>
#include <hvcore/hvcore.hpp>

#include "block_transfer.hpp"
#include "outputs.hpp"
#include "pending_call.hpp"

namespace hvcore::python {

/// The collectives that a block_transfer can stand for. It handles one call at a time, so these are
/// the ones that are never fused.
enum class list_collective : std::uint8_t {
  gather = static_cast<std::uint8_t>(detail::collective::gather),
  scatter = static_cast<std::uint8_t>(detail::collective::scatter),
  alltoall = static_cast<std::uint8_t>(detail::collective::alltoall),
};

/// Each call returns a pending_call, which keeps its tensors alive. If an output is None, the call
/// works in place or allocates.
///
/// A communicator has several submitters, which differ in how they submit. They are immutable.
class submitter {
  using kind = detail::collective;
  using optional_list = std::optional<nb::list>;

 public:
  using started = std::unique_ptr<pending_call>;

  struct target {
    std::shared_ptr<detail::engine> engine;
    int rank = 0;
    std::function<void(int)> attach_gpu;
  };

  explicit submitter(target to) : target_(std::make_shared<const target>(std::move(to))) {}

  /// Returns another submitter for the same communicator.
  /// - If it `blocks`, a call in host memory may take the fast path, and waits briefly.
  /// - A positive `timeout`, in seconds, replaces the communicator's.
  /// - The ranks compare the `summary` as a further property of a collective.
  [[nodiscard]] submitter with(bool blocks, double timeout, std::string_view summary) const {
    submitter made(target_);
    made.blocks_ = blocks;
    made.timeout_ = seconds(timeout);
    if (!summary.empty()) {
      detail::write_property(made.details_, "the call", summary);
    }
    return made;
  }

  // ---- Reductions ----

  [[nodiscard]] started allreduce(const nb::list& inputs, const optional_list& outputs,
                                  std::string_view name, reduce_op op, double prescale,
                                  double postscale, compression method,
                                  stream_address stream) const {
    const allreduce_options options{name, op, prescale, postscale, method, stream_at(stream)};
    return start_reduction<kind::allreduce>(inputs, outputs, options);
  }

  [[nodiscard]] started reduce(const nb::list& inputs, const optional_list& outputs,
                               std::string_view name, reduce_op op, double prescale,
                               double postscale, int root, stream_address stream) const {
    const reduce_options options{name, op, prescale, postscale, root, stream_at(stream)};
    return start_reduction<kind::reduce>(inputs, outputs, options);
  }

  [[nodiscard]] started scan(const nb::list& inputs, const optional_list& outputs,
                             std::string_view name, reduce_op op, bool is_exclusive,
                             stream_address stream) const {
    const scan_options options{name, op, stream_at(stream)};
    return is_exclusive ? start_reduction<kind::exclusive_scan>(inputs, outputs, options)
                        : start_reduction<kind::scan>(inputs, outputs, options);
  }

  [[nodiscard]] started reducescatter(const nb::list& inputs, const optional_list& outputs,
                                      std::string_view name, reduce_op op, double prescale,
                                      double postscale, stream_address stream) const {
    const reducescatter_options options{name, op, prescale, postscale, stream_at(stream)};
    if (outputs) {
      return start_reduction<kind::reducescatter>(inputs, outputs, options);
    }
    borrowed_tensors held;
    const std::vector from = held.each(inputs, &borrowed_tensors::input);
    return start(held, detail::calls::make<kind::reducescatter>(list_of(from), options),
                 detail::group_output());
  }

  [[nodiscard]] started sparse_allreduce(nb::handle indices, nb::handle rows, std::string_view name,
                                         reduce_op op, double prescale, double postscale,
                                         stream_address stream) const {
    borrowed_tensors held;
    const any_view keys = held.input(indices);
    const any_view values = held.input(rows);
    const sparse_allreduce_options options{name, op, prescale, postscale, stream_at(stream)};
    const detail::sparse_call composed(list_of(keys), list_of(values), options);
    const detail::kernel_set* const kernels = raw_view_of(values).kernels;
    detail::call call = composed.get();
    if (keys.element().type == element_type::int32) {
      return start(held, call, any_sparse_output<std::int32_t>(options, kernels));
    }
    if (keys.element().type != element_type::int64) {
      call.validation_error = "the indices must be int32 or int64";
    }
    return start(held, call, any_sparse_output<std::int64_t>(options, kernels));
  }

  // ---- Collectives that only move data ----

  [[nodiscard]] started broadcast(nb::handle tensor, std::string_view name, int root,
                                  stream_address stream) const {
    borrowed_tensors held;
    const any_view view = held.output(tensor);
    const broadcast_options options{name, root, stream_at(stream)};
    return start(held, detail::calls::in_place<kind::broadcast>(list_of(view), options));
  }

  [[nodiscard]] started allgather(const nb::list& inputs, const optional_list& outputs,
                                  std::string_view name, stream_address stream) const {
    borrowed_tensors held;
    const std::vector from = held.each(inputs, &borrowed_tensors::input);
    const allgather_options options{name, stream_at(stream)};
    detail::call call = detail::calls::make<kind::allgather>(list_of(from), options);
    if (!outputs) {
      return start(held, call, detail::group_output());
    }
    listed_outputs to{held.each(*outputs, &borrowed_tensors::output)};
    if (to.views.size() != from.size()) {
      call.validation_error = "there must be one output for each input";
    }
    return start(held, call, detail::caller_group_output(std::move(to)));
  }

  [[nodiscard]] started gather(nb::handle input, nb::handle output, std::string_view name, int root,
                               stream_address stream) const {
    borrowed_tensors held;
    const any_view from = held.input(input);
    const gather_options options{name, root, stream_at(stream)};
    return start_into(held, detail::calls::make<kind::gather>(list_of(from), options), output);
  }

  [[nodiscard]] started scatter(nb::handle input, nb::handle output, std::string_view name,
                                int root, const std::vector<std::int64_t>& splits,
                                stream_address stream) const {
    borrowed_tensors held;
    const any_view from = held.input(input);
    const scatter_options options{name, root, splits, stream_at(stream)};
    const detail::calls::scatter_call composed(list_of(from), options, target_->rank);
    return start_into(held, composed.get(), output);
  }

  /// If `expected` is not empty, it has the number of rows that `output` must get from each rank.
  [[nodiscard]] started alltoall(nb::handle input, nb::handle output, std::string_view name,
                                 const std::vector<std::int64_t>& splits,
                                 std::vector<std::size_t> expected, stream_address stream) const {
    borrowed_tensors held;
    const any_view from = held.input(input);
    const split_list counts(splits);
    const alltoall_options options{name, counts, stream_at(stream)};
    const detail::call call = detail::calls::make<kind::alltoall>(list_of(from), options);
    if (output.is_none()) {
      return start(held, call, detail::alltoall_output<void, any_space>());
    }
    return start(held, call,
                 checked_alltoall_output(held.output(output), std::move(expected), self()));
  }

  /// Sends `inputs[r]` to each rank r, and receives `outputs[r]` from it. None is an empty block,
  /// and block_transfer has the other rules. Errors and reports name the call as `stands_for`.
  [[nodiscard]] started transfer_blocks(const nb::list& inputs, const nb::list& outputs,
                                        list_collective stands_for, int root,
                                        bool sizes_agree) const {
    borrowed_tensors held;
    any_view model;  // The ranks compare its element type.
    const auto borrow = [&](const nb::list& tensors) {
      std::vector<any_view> views;
      for (const nb::handle each : tensors) {
        views.push_back(each.is_none() ? any_view() : held.output(each));
        model = each.is_none() ? model : any_view(nullptr, views.back().element().type, shape{0});
      }
      return views;
    };
    block_transfer transfer(borrow(inputs), borrow(outputs), sizes_agree);
    detail::call call{.header = {.kind = static_cast<kind>(stands_for), .root = root},
                      .inputs = list_of(model),
                      .run = &block_transfer::run};
    if (transfer.has_overlap(self())) {
      call.validation_error = "an output overlaps an input";
    }
    return start(held, call, std::move(transfer));
  }

  [[nodiscard]] started broadcast_bytes(const nb::bytes& bytes, std::string_view name,
                                        int root) const {
    std::string own(bytes.c_str(), target_->rank == root ? bytes.size() : 0);
    return start_with_bytes<kind::broadcast_bytes, std::string>(std::move(own),
                                                                broadcast_options{name, root});
  }

  [[nodiscard]] started allgather_bytes(const nb::bytes& bytes, std::string_view name) const {
    return start_with_bytes<kind::allgather_bytes, std::vector<std::string>>(
        {bytes.c_str(), bytes.size()}, allgather_options{name});
  }

  // ---- Messages ----

  [[nodiscard]] started send(nb::handle tensor, int peer, std::string_view name,
                             stream_address stream) const {
    borrowed_tensors held;
    const any_view view = held.input(tensor);
    const message_options options{name, stream_at(stream)};
    return start(held, detail::calls::message<kind::send>(list_of(view), peer, options));
  }

  [[nodiscard]] started recv(nb::handle tensor, int peer, std::string_view name,
                             stream_address stream) const {
    borrowed_tensors held;
    const any_view view = held.output(tensor);
    const message_options options{name, stream_at(stream)};
    return start(held, detail::calls::message<kind::recv>(list_of(view), peer, options, true),
                 detail::sender_output());
  }

  /// Receives a message of any type and shape into a new tensor in host memory.
  [[nodiscard]] started recv_new(int peer, std::string_view name) const {
    borrowed_tensors none;
    return start(none, detail::calls::message<kind::recv>({}, peer, message_options{name}),
                 detail::owned_message_output<void, any_space>());
  }

  // ---- Calls without tensors ----

  [[nodiscard]] started barrier(std::string_view name) const {
    borrowed_tensors none;
    return start(none, detail::calls::make<kind::barrier>({}, call_options{name}));
  }

  [[nodiscard]] started join() const {
    borrowed_tensors none;
    return start(none, detail::calls::join<true>(), detail::join_output());
  }

  /// Takes the place of an unnamed collective that this rank could not make. The other ranks get a
  /// mismatch_error with the `reason`, and so do not match their call with this rank's next.
  void refuse(std::string_view reason) const {
    borrowed_tensors none;
    const call_options unnamed;
    detail::call call = detail::calls::make<kind::barrier>({}, unnamed);
    call.header.kind = kind::rejected;
    call.validation_error = reason;
    try {
      static_cast<void>(start(none, call));
    } catch (const usage_error&) {  // NOLINT(bugprone-empty-catch): the caller has its own error.
    }
  }

 private:
  explicit submitter(std::shared_ptr<const target> to) : target_(std::move(to)) {}

  [[nodiscard]] std::size_t self() const { return static_cast<std::size_t>(target_->rank); }

  static detail::view_list list_of(const any_view& view) {
    return detail::view_list::of<detail::with_kernels::yes>(&view);
  }

  static detail::view_list list_of(const std::vector<any_view>& views) {
    return detail::view_list::of<detail::with_kernels::yes>(views.data(), views.size());
  }

  /// Reduces into `outputs`, or in place if that is None.
  template <kind Kind, class Options>
  [[nodiscard]] started start_reduction(const nb::list& inputs, const optional_list& outputs,
                                        const Options& options) const {
    constexpr auto* widening = detail::widening_for<void, any_space>();
    borrowed_tensors held;
    const std::vector to = held.each(outputs ? *outputs : inputs, &borrowed_tensors::output);
    if (!outputs) {
      return start(held, detail::calls::in_place<Kind>(list_of(to), options, widening));
    }
    const std::vector from = held.each(inputs, &borrowed_tensors::input);
    return start(held,
                 detail::calls::out_of_place<Kind>(list_of(from), list_of(to), options, widening));
  }

  /// Writes the result to `output`, or to a new tensor if that is None.
  started start_into(borrowed_tensors& held, const detail::call& call, nb::handle output) const {
    if (output.is_none()) {
      return start(held, call, detail::tensor_output<void, any_space>());
    }
    return start(held, call, detail::caller_output<any_view, any_view>(held.output(output)));
  }

  template <kind Kind, class Result, class Options>
  [[nodiscard]] started start_with_bytes(std::string own, const Options& options) const {
    borrowed_tensors none;
    detail::bytes_output<Result> outputs(std::move(own));
    const detail::call call = detail::calls::make<Kind>(outputs.input(), options);
    return start(none, call, std::move(outputs));
  }

  started start(borrowed_tensors& held, const detail::call& call) const {
    return submit<void>(held, call, nullptr);
  }

  template <class Outputs>
  started start(borrowed_tensors& held, const detail::call& call, Outputs outputs) const {
    return submit<typename Outputs::result_type>(held, call,
                                                 std::make_unique<Outputs>(std::move(outputs)));
  }

  template <class Result>
  started submit(borrowed_tensors& held, detail::call call,
                 std::unique_ptr<detail::output_allocator> outputs) const {
    orphaned_calls::sweep();
    call.result = outputs.get();
    call.own_timeout = timeout_;
    call.details = details_;
    if (const std::optional<int> gpu = held.gpu()) {
      target_->attach_gpu(*gpu);
    } else if (blocks_) {
      return submit_blocking<Result>(held, call, std::move(outputs));
    }
    // The GIL stays held, since submitting a call waits neither for a rank nor for the GIL.
    basic_request<Result> request(target_->engine, call, std::move(outputs));
    return std::make_unique<pending_call>(std::move(held), std::move(request), false);
  }

  template <class Result>
  started submit_blocking(borrowed_tensors& held, const detail::call& call,
                          std::unique_ptr<detail::output_allocator> outputs) const {
    basic_request<Result> request;
    bool has_finished = false;
    {
      const released_gil unlocked;
      request = detail::request_access::start_blocking<Result>(target_->engine, call,
                                                               std::move(outputs), signal_interval);
      has_finished = request.wait_for(seconds::zero());
    }
    return std::make_unique<pending_call>(std::move(held), std::move(request), has_finished);
  }

  std::shared_ptr<const target> target_;
  bool blocks_ = false;
  seconds timeout_{};
  std::string details_;
};

inline void bind_submitter(nb::module_& module) {
  using self = submitter;
  const nb::arg any;
  const auto or_none = nb::arg().none();
  nb::enum_<list_collective>(module, "ListCollective")
      .value("GATHER", list_collective::gather)
      .value("SCATTER", list_collective::scatter)
      .value("ALLTOALL", list_collective::alltoall);
  nb::class_<self>(module, "Submitter")
      .def("with_options", &self::with)
      .def("allreduce", &self::allreduce, any, or_none, any, any, any, any, any, any)
      .def("reduce", &self::reduce, any, or_none, any, any, any, any, any, any)
      .def("scan", &self::scan, any, or_none, any, any, any, any)
      .def("reducescatter", &self::reducescatter, any, or_none, any, any, any, any, any)
      .def("sparse_allreduce", &self::sparse_allreduce)
      .def("broadcast", &self::broadcast)
      .def("allgather", &self::allgather, any, or_none, any, any)
      .def("gather", &self::gather, any, or_none, any, any, any)
      .def("scatter", &self::scatter, any, or_none, any, any, any, any)
      .def("alltoall", &self::alltoall, any, or_none, any, any, any, any)
      .def("transfer_blocks", &self::transfer_blocks)
      .def("broadcast_bytes", &self::broadcast_bytes)
      .def("allgather_bytes", &self::allgather_bytes)
      .def("send", &self::send)
      .def("recv", &self::recv)
      .def("recv_new", &self::recv_new)
      .def("barrier", &self::barrier)
      .def("join", &self::join)
      .def("refuse", &self::refuse);
}

}  // namespace hvcore::python
