// Notifies hvcore when autograd has accumulated a parameter's gradient.
#pragma once

#include <torch/autograd.h>
#include <torch/utils.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail::libtorch {

/// While the object lives, it calls a function whenever a backward pass has added to a parameter's
/// gradient. A hook on the tensor itself would not do, because that runs before the gradient is
/// accumulated, and also runs for autograd::grad().
class gradient_hook {
 public:
  gradient_hook(const torch::Tensor& leaf, std::function<void()> action)
      : accumulator_(accumulator_of(leaf)),
        key_(accumulator_.function->add_post_hook(std::make_unique<caller>(std::move(action)))) {}

  gradient_hook(const gradient_hook&) = delete;
  gradient_hook& operator=(const gradient_hook&) = delete;
  ~gradient_hook() { accumulator_.function->del_post_hook(key_); }

 private:
  using variable_list = torch::autograd::variable_list;

  class caller final : public torch::autograd::FunctionPostHook {
   public:
    explicit caller(std::function<void()> action) : action_(std::move(action)) {}

    variable_list operator()(const variable_list& outputs,
                             const variable_list& /*inputs*/) override {
      action_();
      return outputs;
    }

   private:
    std::function<void()> action_;
  };

  /// Returns the autograd node that accumulates the gradient of `leaf`, which is found through the
  /// graph of a trivial view.
  static torch::autograd::Edge accumulator_of(const torch::Tensor& leaf) {
    const torch::AutoGradMode with_a_graph(true);
    return leaf.view_as(leaf).grad_fn()->next_edge(0);
  }

  // This keeps the node and its hook alive. The parameter has only a weak pointer to the node.
  torch::autograd::Edge accumulator_;
  std::uintptr_t key_;
};

}  // namespace hvcore::detail::libtorch
