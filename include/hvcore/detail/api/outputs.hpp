// The output allocators. Each provides the outputs of some calls, and turns them into the result.
#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <hvcore/detail/interface/output_allocator.hpp>
#include <hvcore/detail/transport/device.hpp>
#include <hvcore/results.hpp>
#include <hvcore/tensor.hpp>

namespace hvcore {

/// The output of a call whose result has a size that is not known in advance. It is either a view
/// of the right size, or an allocator: a function that takes the result's `const shape&` and
/// returns such a view. An allocator may run on any thread, and must not call the communicator.
template <class Output, class T, class Space = host_space>
concept output_for = std::same_as<Output, tensor_view<T, Space>> ||
                     std::is_invocable_r_v<tensor_view<T, Space>, Output&, const shape&>;

/// An allocator for a grouped call. It takes a tensor's index in the group and the shape of that
/// tensor's result, and returns a view for the result.
template <class Allocator>
concept group_allocator = std::is_invocable_r_v<any_view, Allocator&, std::size_t, const shape&>;

namespace detail {

/// One of device::allocate(), for work in a batch, and device::allocate_now().
using device_allocation = std::unique_ptr<device_memory> (device::*)(std::size_t);

/// Allocates an output in `made`, on `gpu` if that is not null.
inline raw_view make_output(any_tensor& made, element_info element, const shape& extents,
                            device* gpu, device_allocation allocate = &device::allocate) {
  made = gpu == nullptr
             ? any_tensor(element, extents)
             : any_tensor(element, extents,
                          (gpu->*allocate)(element_count(extents, element.size) * element.size));
  return {static_cast<std::byte*>(made.data()), element, nullptr, &layout_of(made),
          made.on_device()};
}

/// Allocates the output itself, as a tensor that the caller will own.
template <class T, class Space, class Result = tensor<T, Space>,
          device_allocation Allocate = &device::allocate>
class owning_output : public typed_output<Result> {
 public:
  owning_output() { this->owns_outputs = true; }

  raw_view allocate(std::size_t /*index*/, element_info element, const shape& extents) override {
    return make_output(values_, element, extents, this->gpu, Allocate);
  }

 protected:
  tensor<T, Space> take_values() {
    values_.free_on(this->stream);
    return tensor<T, Space>(std::move(values_));
  }

 private:
  any_tensor values_;
};

template <class T, class Space>
class tensor_output final : public owning_output<T, Space> {
 public:
  tensor<T, Space> take() override { return this->take_values(); }
};

/// Gets the output from the caller's view or allocator. For a blocking call, `Output` is a
/// reference, since copying a view takes a noticeable part of a small call.
template <class View, class Output, class Result = void>
class borrowing_output : public typed_output<Result> {
  static constexpr bool is_view = std::same_as<std::remove_reference_t<Output>, View>;

 public:
  explicit borrowing_output(Output&& output) : output_(std::forward<Output>(output)) {}

  raw_view allocate(std::size_t /*index*/, element_info /*element*/,
                    const shape& extents) override {
    if constexpr (is_view) {
      return erase_type<with_kernels::no>(output_);
    } else {
      allocated_ = output_(extents);
      return erase_type<with_kernels::no>(allocated_);
    }
  }

 private:
  Output output_;
  std::conditional_t<is_view, std::nullptr_t, View> allocated_{};
};

template <class View, class Output>
class caller_output final : public borrowing_output<View, Output> {
 public:
  using borrowing_output<View, Output>::borrowing_output;
  void take() override {}
};

/// Extends an output allocator to remember how many rows came from each rank.
template <class Base>
class counting_output : public Base {
 public:
  using Base::Base;

  void note_rows(std::span<const std::size_t> rows) override {
    rows_.assign(rows.begin(), rows.end());
  }

 protected:
  std::vector<std::size_t> rows_;
};

template <class T, class Space>
class alltoall_output final
    : public counting_output<owning_output<T, Space, alltoall_result<T, Space>>> {
 public:
  alltoall_result<T, Space> take() override {
    return {this->take_values(), std::move(this->rows_)};
  }
};

template <class View, class Output>
class splits_output final
    : public counting_output<borrowing_output<View, Output, std::vector<std::size_t>>> {
 public:
  using splits_output::counting_output::counting_output;
  std::vector<std::size_t> take() override { return std::move(this->rows_); }
};

/// Allocates an output for each tensor of a group.
template <class Result>
class owning_group_output : public typed_output<Result> {
 public:
  owning_group_output() { this->owns_outputs = true; }

  raw_view allocate(std::size_t index, element_info element, const shape& extents) override {
    if (tensors_.size() <= index) {
      tensors_.resize(index + 1);
    }
    return make_output(tensors_[index], element, extents, this->gpu);
  }

 protected:
  std::vector<any_tensor> tensors_;
};

class group_output final : public owning_group_output<std::vector<any_tensor>> {
 public:
  std::vector<any_tensor> take() override {
    for (any_tensor& each : tensors_) {
      each.free_on(stream);
    }
    return std::move(tensors_);
  }
};

template <class Allocator>
class caller_group_output final : public typed_output<void> {
 public:
  explicit caller_group_output(Allocator allocator) : allocator_(std::move(allocator)) {}

  raw_view allocate(std::size_t index, element_info /*element*/, const shape& extents) override {
    view_ = allocator_(index, extents);
    return raw_view_of(view_);
  }

  void take() override {}

 private:
  Allocator allocator_;
  any_view view_;
};

/// Holds this rank's byte string while it is sent, and receives all ranks' strings end to end.
template <class Result>
class bytes_output final : public counting_output<typed_output<Result>> {
 public:
  explicit bytes_output(std::string own) : own_(new sent) {
    own_->text = std::move(own);
    own_->view = tensor_view(own_->text);
  }

  /// The list stays valid when this object is moved.
  [[nodiscard]] view_list input() const { return view_list::of<with_kernels::no>(&own_->view); }

  raw_view allocate(std::size_t /*index*/, element_info /*element*/,
                    const shape& extents) override {
    received_.resize(extents[0]);
    view_ = tensor_view(received_);
    return erase_type<with_kernels::no>(view_);
  }

  Result take() override {
    if constexpr (std::same_as<Result, std::string>) {
      return std::move(received_);
    } else {
      Result parts;
      std::size_t first = 0;
      for (const std::size_t length : this->rows_) {
        parts.emplace_back(received_, first, length);
        first += length;
      }
      return parts;
    }
  }

 private:
  struct sent {
    std::string text;
    tensor_view<char> view;
  };

  std::unique_ptr<sent> own_;
  std::string received_;
  tensor_view<char> view_;
};

class join_output final : public typed_output<int> {
 public:
  int take() override { return last_joined; }
};

}  // namespace detail
}  // namespace hvcore
