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
#include <hvcore/training/gradient_reducer.hpp>

namespace hvcore {

/// Makes any LibTorch optimizer data-parallel: call step() and zero_grad() on this instead. Each
/// gradient is reduced while the backward pass goes on. The communicator and the optimizer must
/// outlive it. Neither copyable nor movable, since hooks refer to it.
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
        reducer_(comm, describe_parameters(), options) {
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
      is_synchronized_ = true;
    }
    return norm_;
  }

  /// Collective.
  void step() {
    synchronize();
    optimizer_.step();
    end_step();
  }

  /// For an optimizer that evaluates the loss itself, as LBFGS does. It sees the average loss.
  torch::Tensor step(const torch::optim::Optimizer::LossClosure& closure) {
    torch::Tensor loss = optimizer_.step([&] {
      torch::Tensor own = closure().detach().clone();
      is_synchronized_ = false;
      synchronize();
      comm_.allreduce(view_of(own), {.name = name_for("loss"),
                                     .op = reduce_op::average,
                                     .stream = reducer_.options().stream});
      return own;
    });
    end_step();
    return loss;
  }

  /// After a backward pass that no step() has followed, all ranks must call it.
  void zero_grad(bool set_to_none = true) {
    if (has_marks()) {
      reducer_.finish();
    }
    is_synchronized_ = false;
    const torch::NoGradGuard outside_the_graph;
    for (entry& each : entries_) {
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

 private:
  using shard = detail::libtorch::optimizer_shard;

  struct entry {
    std::string name;
    torch::Tensor value;
    bool is_optimized = false;
    bool is_trained = false;
    const void* address = nullptr;
    torch::Tensor bucket{};  ///< Its gradient in the fusion buffer.
  };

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
    hooks_.emplace_back(each.value, [this, index] { take_gradient(index); });
    if (reducer_.options().sharded) {
      shards_.emplace_back(optimizer_, each.value, reducer_.shard(index));
    }
  }

  /// Autograd adds to a gradient where it lies, so only a step's first pass needs the copy.
  void take_gradient(std::size_t index) {
    entry& each = entries_[index];
    torch::Tensor& gradient = each.value.mutable_grad();
    if (!gradient.defined()) {
      return;
    }
    if (!gradient.has_storage() || !gradient.is_alias_of(each.bucket)) {
      const torch::NoGradGuard outside_the_graph;
      each.bucket.copy_(gradient.to_dense());
      gradient = each.bucket.detach();
    }
    is_synchronized_ = false;
    reducer_.mark_ready(index);
  }

  [[nodiscard]] bool has_marks() const {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      if (reducer_.is_marked(index)) {
        return true;
      }
    }
    return false;
  }

  /// Replicas would drift apart without a word.
  void check_parameters_are_unchanged() const {
    constexpr const char* advice = " since the distributed_optimizer was made; make a new one";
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
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      if (entries_[index].is_trained && !reducer_.is_marked(index)) {
        take_gradient(index);  // One that was set by hand, or only zeroed, counts too.
      }
    }
    norm_ = reducer_.finish();
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      entry& each = entries_[index];
      if (reducer_.was_used(index) && !each.value.grad().defined()) {
        each.value.mutable_grad() = each.bucket.detach();
      }
    }
    std::ranges::for_each(shards_, &shard::follow_gradient);
  }

  void end_step() {
    reducer_.gather_values();
    is_synchronized_ = false;
  }

  communicator<Backend>& comm_;
  torch::optim::Optimizer& optimizer_;
  std::vector<entry> entries_;
  std::size_t listed_;
  gradient_reducer<Backend> reducer_;
  std::deque<shard> shards_;
  std::optional<double> norm_;
  std::atomic<bool> is_synchronized_ = false;
  std::deque<detail::libtorch::gradient_hook> hooks_;  // Last, so that they go first.
};

}  // namespace hvcore
