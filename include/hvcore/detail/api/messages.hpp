// Turns the arguments of send() and recv() into calls, and provides the outputs of recv().
#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <utility>

#include <hvcore/detail/api/calls.hpp>
#include <hvcore/detail/api/outputs.hpp>
#include <hvcore/detail/interface/output_allocator.hpp>
#include <hvcore/detail/transport/device.hpp>
#include <hvcore/results.hpp>
#include <hvcore/tensor.hpp>

namespace hvcore {

/// An allocator for recv(): a function that takes the message's `const shape&`, and returns a
/// tensor_view of that shape. It may run on any thread, and must not call the communicator.
template <class Allocator>
concept message_allocator = requires(Allocator& allocator, const shape& extents) {
  typename decltype(allocator(extents))::space;
} && !std::same_as<typename std::invoke_result_t<Allocator&, const shape&>::space, any_space>;

namespace detail {
namespace calls {

/// A receive has one of three forms. In place, it fills its tensor. Otherwise its tensor is empty,
/// and only gives the element type and the memory space. Without a tensor, it takes any type.
template <collective Kind>
[[gnu::always_inline]] inline call message(view_list tensor, int peer,
                                           const message_options& options, bool in_place = false) {
  call made = make<Kind>(tensor, options);
  made.header.root = peer;
  made.in_place = in_place;
  made.make_messenger = &make_messenger;
  return made;
}

}  // namespace calls

/// Serves a receive into the caller's tensor.
class sender_output : public typed_output<int> {
 public:
  int take() override { return sender; }
};

/// Serves a receive into the view that the caller's allocator returns.
template <class Allocator>
class allocated_message final : public sender_output {
 public:
  using view_type = std::invoke_result_t<Allocator&, const shape&>;

  explicit allocated_message(Allocator allocator) : allocator_(std::move(allocator)) {}

  raw_view allocate(std::size_t /*index*/, element_info /*element*/,
                    const shape& extents) override {
    view_ = allocator_(extents);
    return erase_type<with_kernels::no>(view_);
  }

 private:
  Allocator allocator_;
  view_type view_;
};

/// Serves a receive into a new tensor. A message belongs to no batch, so its GPU memory must be
/// ready at once.
template <class T, class Space>
class owned_message_output final
    : public owning_output<T, Space, recv_result<tensor<T, Space>>, &device::allocate_now> {
 public:
  recv_result<tensor<T, Space>> take() override { return {this->take_values(), this->sender}; }
};

}  // namespace detail
}  // namespace hvcore
