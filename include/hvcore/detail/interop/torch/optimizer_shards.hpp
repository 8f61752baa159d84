// Shards any LibTorch optimizer that works element by element. Each of its parameters is replaced
// by a flat slice, so that it keeps state only for that slice.
#pragma once

#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/interop/torch/broadcast.hpp>

namespace hvcore::detail::libtorch {

/// Returns a view of the tensor whose dimensions are sorted by descending stride. The view is
/// contiguous if the tensor has no gaps between its elements.
inline torch::Tensor in_memory_order(const torch::Tensor& tensor) {
  if (tensor.is_contiguous()) {
    return tensor.detach();
  }
  std::vector<std::int64_t> order(static_cast<std::size_t>(tensor.dim()));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t d) { return tensor.stride(d); });
  return tensor.detach().permute(order);
}

/// Returns a flat view of some elements of a tensor without gaps, counted in memory order.
inline torch::Tensor slice_of(const torch::Tensor& dense, row_range part) {
  return in_memory_order(dense).view(-1).narrow(0, static_cast<std::int64_t>(part.first),
                                                static_cast<std::int64_t>(part.count));
}

/// Moves the optimizer's state for the parameter `from` to the parameter `to`. Each state tensor
/// with the shape of `from` is passed through `convert`. The state goes through an archive, since
/// that is the only access to the state of an optimizer whose type is unknown.
inline void move_state(torch::optim::Optimizer& optimizer, const torch::Tensor& from,
                       const torch::Tensor& to,
                       const std::function<torch::Tensor(const torch::Tensor&)>& convert) {
  const auto found = optimizer.state().find(from.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) {
    return;
  }
  torch::serialize::OutputArchive saved;
  found->second->serialize(saved);
  torch::serialize::InputArchive fields = archive_of(bytes_of(saved), from.device());
  torch::serialize::OutputArchive converted;
  for (const std::string& key : fields.keys()) {
    c10::IValue field;
    fields.read(key, field);
    const bool is_by_element = field.isTensor() && field.toTensor().sizes() == from.sizes();
    if (field.isTensor() && !is_by_element && field.toTensor().numel() > 1) {
      raise<usage_error>({"the optimizer's ", in_quotes(key), " has the shape ",
                          c10::str(field.toTensor().sizes()), " for a parameter of ",
                          c10::str(from.sizes()), ", so it cannot be sharded; ",
                          "if it was saved while sharded, use distributed_optimizer::save()"});
    }
    converted.write(key, is_by_element ? convert(field.toTensor()) : field);
  }
  torch::serialize::InputArchive loaded = archive_of(bytes_of(converted), to.device());
  found->second->serialize(loaded);
  std::unique_ptr<torch::optim::OptimizerParamState> state = std::move(found->second);
  optimizer.state().erase(found);
  optimizer.state()[to.unsafeGetTensorImpl()] = std::move(state);
}

/// While the object lives, the optimizer holds this rank's slice of a parameter in place of the
/// whole parameter.
class optimizer_shard {
 public:
  optimizer_shard(torch::optim::Optimizer& optimizer, torch::Tensor whole, row_range part)
      : optimizer_(optimizer),
        whole_(std::move(whole)),
        part_(part),
        slice_(slice_of(whole_, part)) {
    split();
  }

  optimizer_shard(const optimizer_shard&) = delete;
  optimizer_shard& operator=(const optimizer_shard&) = delete;

  /// Gives the optimizer the whole parameter back. State that has not been merged is dropped.
  ~optimizer_shard() {
    optimizer_.state().erase(slice_.unsafeGetTensorImpl());
    replace(slice_, whole_);
  }

  /// Replaces the whole parameter and its state by this rank's slice of them.
  void split() {
    move_state(optimizer_, whole_, slice_, [&](const torch::Tensor& state) {
      return slice_of(torch::empty_like(whole_, state.options()).copy_(state), part_).clone();
    });
    replace(whole_, slice_);
  }

  /// Undoes split() by gathering the state from all ranks. It is collective.
  template <class Backend>
  void merge(communicator<Backend>& comm, const allgather_options& options) {
    move_state(optimizer_, slice_, whole_, [&](const torch::Tensor& state) {
      torch::Tensor all = torch::empty_like(whole_, state.options());
      comm.allgather(hvcore::view_of(state), hvcore::view_of(in_memory_order(all).view(-1)),
                     options);
      return all;
    });
    replace(slice_, whole_);
  }

  /// Sets the slice's gradient to its part of the whole parameter's gradient, if there is one.
  void take_gradient() {
    slice_.mutable_grad() =
        whole_.grad().defined() ? slice_of(whole_.grad(), part_).detach() : torch::Tensor();
  }

  /// Clears the slice's gradient, which would otherwise keep the whole gradient's memory allocated
  /// during the next backward pass.
  void drop_gradient() { slice_.mutable_grad().reset(); }

 private:
  void replace(const torch::Tensor& from, const torch::Tensor& to) {
    for (torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (torch::Tensor& each : group.params()) {
        if (each.is_same(from)) {
          each = to;
        }
      }
    }
  }

  torch::optim::Optimizer& optimizer_;
  torch::Tensor whole_;
  row_range part_;
  torch::Tensor slice_;
};

}  // namespace hvcore::detail::libtorch
