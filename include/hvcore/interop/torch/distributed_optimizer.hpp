#pragma once

#include <torch/optim/lbfgs.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/interop/torch/gradient_hook.hpp>
#include <hvcore/interop/torch/optimizer_shards.hpp>
#include <hvcore/interop/torch/sent_gradient.hpp>
#include <hvcore/training/gradient_reducer.hpp>

namespace hvcore {

/// Makes any LibTorch optimizer data-parallel: call step() and zero_grad() on this instead. With
/// overlap, each gradient is reduced while the backward pass goes on. The communicator and the
/// optimizer must outlive it. Neither copyable nor movable, since hooks refer to it.
template <class Backend>
class distributed_optimizer {
 public:
  /// Collective. Every rank gets rank 0's parameters, buffers and optimizer state.
  distributed_optimizer(communicator<Backend>& comm, torch::optim::Optimizer& optimizer,
                        const torch::nn::Module& model, const reducer_options& options = {})
      : comm_(comm),
        optimizer_(optimizer),
        entries_(list_parameters(model, options)),
        listed_(count_parameters()),
        passes_per_step_(options.passes_per_step),
        reducer_(comm, describe_parameters(), marked_once(options)) {
    broadcast_buffers(comm, model, {.name = name_for("buffers"), .stream = options.stream});
    broadcast_optimizer_state(comm, optimizer, {.name = name_for("optimizer")});
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      if (entries_[index].is_trained) {
        attach(index);
      }
    }
  }

  distributed_optimizer(const distributed_optimizer&) = delete;
  distributed_optimizer& operator=(const distributed_optimizer&) = delete;

  /// Collective. Ends the reductions, so that grad() holds the result, and may be changed before
  /// step(). With `max_norm`, returns the norm before clipping.
  std::optional<double> synchronize() {
    if (!is_synchronized_) {
      check_parameters_are_unchanged();
      finish();
    }
    return norm_;
  }

  /// Collective.
  void step() {
    synchronize();
    std::ranges::for_each(shards_, &shard::follow_gradient);
    optimizer_.step();
    end_step();
  }

  /// For an optimizer that evaluates the loss itself, as LBFGS does. It sees the average loss.
  torch::Tensor step(const torch::optim::Optimizer::LossClosure& closure) {
    torch::Tensor loss = optimizer_.step([&] {
      torch::Tensor own = closure().detach().clone();
      is_synchronized_ = false;
      synchronize();
      std::ranges::for_each(shards_, &shard::follow_gradient);
      comm_.allreduce(view_of(own), {.name = name_for("loss"),
                                     .op = reduce_op::average,
                                     .stream = reducer_.options().stream});
      return own;
    });
    end_step();
    return loss;
  }

  /// Collective. Gives up the gradients of a step.
  void discard() {
    forget_passes();
    reducer_.discard();
    zero_grad();
  }

  /// If gradients are being reduced it discards them, and then all ranks must do that.
  void zero_grad(bool set_to_none = true) {
    bool has_sent = false;
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      has_sent = has_sent || entries_[index].sent || reducer_.is_marked(index);
    }
    forget_passes();
    if (has_sent) {
      reducer_.discard();
    }
    is_synchronized_ = false;
    const torch::NoGradGuard outside_the_graph;
    for (entry& each : entries_) {
      each.lent.reset();
      torch::Tensor& gradient = each.value.mutable_grad();
      if (each.is_optimized && gradient.defined()) {
        gradient = set_to_none ? torch::Tensor() : gradient.detach().zero_();
      }
    }
  }

  /// Collective if `sharded`. Writes what the plain optimizer would, for any number of ranks to
  /// load.
  void save(torch::serialize::OutputArchive& archive) {
    for (shard& each : shards_) {
      each.merge(comm_, {.name = name_for("state"), .stream = reducer_.options().stream});
    }
    optimizer_.save(archive);
    std::ranges::for_each(shards_, &shard::split);
  }

  /// Collective if `sharded`. Leaves the optimizer whole and on its own, to be used or wrapped
  /// anew.
  void release() {
    zero_grad();
    hooks_.clear();
    for (; !shards_.empty(); shards_.pop_front()) {
      shards_.front().merge(comm_,
                            {.name = name_for("state"), .stream = reducer_.options().stream});
    }
    is_released_ = true;
  }

 private:
  using shard = detail::libtorch::optimizer_shard;

  struct entry {
    std::string name;
    torch::Tensor value;
    bool is_optimized = false;
    bool is_trained = false;
    const void* address = nullptr;
    torch::Tensor bucket{};  ///< Its gradient in the fusion buffer.
    std::size_t passes = 0;
    std::optional<detail::libtorch::sent_gradient> sent{};  ///< Or due to be, without overlap.
    torch::Tensor lent{};  ///< grad(), while it is reduced where it lies.
  };

  /// Passes add up in grad(), and only their sum goes to the reducer.
  static reducer_options marked_once(reducer_options options) {
    options.passes_per_step = 1;
    return options;
  }

  /// Each once: the model's, and then any others of the optimizer's.
  [[nodiscard]] std::vector<entry> list_parameters(const torch::nn::Module& model,
                                                   const reducer_options& options) const {
    if (options.sharded && dynamic_cast<torch::optim::LBFGS*>(&optimizer_) != nullptr) {
      detail::raise<usage_error>(
          {"LBFGS does not work element by element, so it cannot be sharded"});
    }
    std::vector<entry> entries;
    std::map<const void*, std::size_t> places;
    const auto add = [&](const std::string& name, const torch::Tensor& value) -> entry& {
      const auto [place, is_new] = places.try_emplace(value.unsafeGetTensorImpl(), entries.size());
      return is_new ? entries.emplace_back(entry{name, value}) : entries[place->second];
    };
    for (const auto& each : model.named_parameters()) {
      add(each.key(), each.value());
    }
    for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (const torch::Tensor& value : group.params()) {
        entry& found = add("#" + std::to_string(entries.size()), value);
        found.is_optimized = true;
        found.is_trained = value.requires_grad();
      }
    }
    return entries;
  }

  [[nodiscard]] std::size_t count_parameters() const {
    std::size_t count = 0;
    for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      count += group.params().size();
    }
    return count;
  }

  std::vector<parameter> describe_parameters() {
    std::vector<parameter> all;
    std::map<const void*, const entry*> by_address;
    for (entry& each : entries_) {
      const detail::text what = detail::concat({"the parameter ", detail::in_quotes(each.name)});
      each.address = detail::libtorch::view_of(each.value, what).data();
      all.push_back(
          {each.name, view_of(detail::libtorch::in_memory_order(each.value)), !each.is_trained});
      if (each.is_trained && !all.back().value.is_contiguous()) {
        detail::raise<usage_error>({what, " has gaps between its elements; make it contiguous()"});
      }
      if (const entry* const first = by_address.try_emplace(each.address, &each).first->second;
          first != &each && each.is_trained && each.value.numel() != 0) {
        detail::raise<usage_error>({what, " is another tensor in the memory of ",
                                    detail::in_quotes(first->name),
                                    "; to tie them, use one tensor"});
      }
    }
    return all;
  }

  [[nodiscard]] std::string name_for(const char* call) const {
    return reducer_.options().name + " " + call;
  }

  void attach(std::size_t index) {
    entry& each = entries_[index];
    // A gradient may outlive this, and then keeps the memory alive.
    each.bucket = torch::from_blob(
        reducer_.gradient(index).data(), each.value.sizes(), each.value.strides(),
        [memory = reducer_.buffer().memory()](void* /*data*/) {}, each.value.options());
    hooks_.emplace_back(each.value, [this, index] { count_pass(index); });
    if (reducer_.options().sharded) {
      shards_.emplace_back(optimizer_, each.value, reducer_.shard(index));
    }
  }

  void count_pass(std::size_t index) {
    entry& each = entries_[index];
    is_synchronized_ = false;
    if (each.sent) {
      detail::raise<usage_error>({"the parameter ", detail::in_quotes(each.name),
                                  " got a gradient in more than ", passes_per_step_,
                                  " backward pass(es) of one step, which is passes_per_step"});
    }
    if (each.value.grad().defined() && ++each.passes == passes_per_step_) {
      if (reducer_.options().overlap.value_or(false)) {
        send_copy(index);
      }
      each.sent.emplace(each.value.grad());
    }
  }

  /// A copy goes, so that nothing which the application does to grad() races with the reduction.
  void send_copy(std::size_t index) {
    const torch::NoGradGuard outside_the_graph;
    entry& each = entries_[index];
    torch::Tensor& gradient = each.value.mutable_grad();
    if (gradient.has_storage() && gradient.is_alias_of(each.bucket)) {
      gradient = gradient.clone();
    }
    each.bucket.copy_(gradient.to_dense());
    reducer_.mark_ready(index);
    each.lent.reset();  // From a step that failed.
  }

  /// For the end of a step, when the application cannot touch grad() before the result is there.
  void send_at_end(std::size_t index) {
    entry& each = entries_[index];
    const torch::Tensor& gradient = each.value.grad();
    if (can_be_lent(gradient, each.value)) {
      each.lent = gradient;
      reducer_.mark_ready(index, view_of(detail::libtorch::in_memory_order(gradient)));
    } else {
      send_copy(index);
    }
  }

  /// Whether it is laid out as the value is, and nobody else would see it change.
  static bool can_be_lent(const torch::Tensor& gradient, const torch::Tensor& value) {
    const bool is_plain = gradient.is_cpu() && gradient.layout() == torch::kStrided &&
                          !gradient.requires_grad() && !gradient.is_neg();
    if (!is_plain || gradient.dtype() != value.dtype() || gradient.sizes() != value.sizes() ||
        gradient.strides() != value.strides()) {
      return false;
    }
    const bool owns_its_memory = gradient.storage().resizable();  // from_blob()'s does not.
    return owns_its_memory && gradient.use_count() == 1 && gradient.storage().use_count() == 1;
  }

  void forget_passes() {
    for (entry& each : entries_) {
      each.passes = 0;
      each.sent.reset();
    }
  }

  /// Replicas would drift apart without a word.
  void check_parameters_are_unchanged() const {
    constexpr const char* advice =
        " since the distributed_optimizer was made; release() it, and make a new one";
    if (is_released_) {
      detail::raise<usage_error>({"the distributed_optimizer has been released"});
    }
    if (count_parameters() != listed_) {
      detail::raise<usage_error>({"the optimizer's list of parameters has changed", advice});
    }
    for (const entry& each : entries_) {
      const bool was_thawed = each.is_optimized && !each.is_trained && each.value.grad().defined();
      if (was_thawed || (each.is_trained && each.value.data_ptr() != each.address)) {
        detail::raise<usage_error>({"the parameter ", detail::in_quotes(each.name),
                                    was_thawed ? " has been unfrozen" : " has been moved or loaded",
                                    advice});
      }
    }
  }

  void finish() {
    const entry* changed = nullptr;
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      entry& each = entries_[index];
      if (each.sent && !each.sent->is_still(each.value.grad())) {
        changed = &each;
      }
      if (!reducer_.is_marked(index) && each.is_trained && each.value.grad().defined()) {
        each.sent.reset();   // It holds the tensor too.
        send_at_end(index);  // One that was set by hand, or only zeroed, counts too.
      }
    }
    forget_passes();
    norm_ = reducer_.finish();
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      entry& each = entries_[index];
      const bool has_result = each.lent.defined() && each.lent.is_same(each.value.grad());
      each.lent.reset();
      if (reducer_.was_used(index) && !has_result) {
        each.value.mutable_grad() = each.bucket.detach();
      }
    }
    is_synchronized_ = true;
    if (changed != nullptr) {
      detail::raise<usage_error>({"the gradient of ", detail::in_quotes(changed->name),
                                  " was changed while it was being reduced; call synchronize() "
                                  "first, or clip with max_norm"});
    }
  }

  void end_step() {
    std::ranges::for_each(shards_, &shard::drop_gradient);
    reducer_.gather_values();
    is_synchronized_ = false;
  }

  communicator<Backend>& comm_;
  torch::optim::Optimizer& optimizer_;
  std::vector<entry> entries_;
  std::size_t listed_;
  std::size_t passes_per_step_;
  gradient_reducer<Backend> reducer_;
  std::deque<shard> shards_;
  std::optional<double> norm_;
  bool is_released_ = false;
  std::atomic<bool> is_synchronized_ = false;
  std::deque<detail::libtorch::gradient_hook> hooks_;  // Last, so that they go first.
};

}  // namespace hvcore
