// Where the outputs of each collective come from, and how they become its result.
#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <hvcore/request.hpp>
#include <hvcore/results.hpp>
#include <hvcore/support/function_ref.hpp>
#include <hvcore/support/owned.hpp>
#include <hvcore/tensor.hpp>

namespace hvcore {

/// Where a result of unknown size goes: a view of the right size, or an allocator that
/// takes the result's `const shape&` and returns one. An allocator may run on any thread.
template <class Output, class T, class Space = host_space>
concept output_for = std::same_as<Output, tensor_view<T, Space>> ||
                     std::is_invocable_r_v<tensor_view<T, Space>, Output&, const shape&>;

/// Takes a tensor's place in its group and the result's shape; returns a view for the result.
template <class Allocator>
concept group_allocator = std::is_invocable_r_v<any_view, Allocator&, std::size_t, const shape&>;

namespace detail {

/// Makes an output in the space of the call's tensors.
inline raw_view make_output(any_tensor& made, element_info element, const shape& extents,
                            device* gpu) {
  made = gpu == nullptr
             ? any_tensor(element, extents)
             : any_tensor(element, extents,
                          gpu->allocate(element_count(extents, element.size) * element.size));
  return {static_cast<std::byte*>(made.data()), element, nullptr, &layout_of(made),
          made.on_device()};
}

/// Allocates the output, and returns it.
template <class T, class Space, class Result = tensor<T, Space>>
class owning_source : public result_source<Result> {
 public:
  raw_view allocate(std::size_t /*index*/, element_info element, const shape& extents) override {
    return make_output(values_, element, extents, this->gpu);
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
class tensor_source final : public owning_source<T, Space> {
 public:
  tensor<T, Space> take() override { return this->take_values(); }
};

/// Gets the output from the caller.
template <class View, class Output, class Result = void>
class borrowing_source : public result_source<Result> {
 public:
  explicit borrowing_source(Output output) : output_(std::move(output)) {}

  raw_view allocate(std::size_t /*index*/, element_info /*element*/,
                    const shape& extents) override {
    if constexpr (std::same_as<Output, View>) {
      return erase_type<with_kernels::no>(output_);
    } else {
      view_ = output_(extents);
      return erase_type<with_kernels::no>(view_);
    }
  }

 private:
  Output output_;
  View view_;
};

template <class View, class Output>
class output_source final : public borrowing_source<View, Output> {
 public:
  using borrowing_source<View, Output>::borrowing_source;
  void take() override {}
};

/// Adds the rows that came from each rank to a source.
template <class Source>
class counting_source : public Source {
 public:
  using Source::Source;

  void note_rows(std::span<const std::size_t> rows) override {
    rows_.assign(rows.begin(), rows.end());
  }

 protected:
  std::vector<std::size_t> rows_;
};

template <class T, class Space>
class alltoall_source final
    : public counting_source<owning_source<T, Space, alltoall_result<T, Space>>> {
 public:
  alltoall_result<T, Space> take() override {
    return {this->take_values(), std::move(this->rows_)};
  }
};

template <class View, class Output>
class splits_source final
    : public counting_source<borrowing_source<View, Output, std::vector<std::size_t>>> {
 public:
  using splits_source::counting_source::counting_source;
  std::vector<std::size_t> take() override { return std::move(this->rows_); }
};

/// Allocates an output for each tensor of a group.
template <class Result>
class owning_group_source : public result_source<Result> {
 public:
  raw_view allocate(std::size_t index, element_info element, const shape& extents) override {
    if (tensors_.size() <= index) {
      tensors_.resize(index + 1);
    }
    return make_output(tensors_[index], element, extents, this->gpu);
  }

 protected:
  std::vector<any_tensor> tensors_;
};

class group_source final : public owning_group_source<std::vector<any_tensor>> {
 public:
  std::vector<any_tensor> take() override {
    for (any_tensor& each : tensors_) {
      each.free_on(stream);
    }
    return std::move(tensors_);
  }
};

template <class Allocator>
class group_allocator_source final : public result_source<void> {
 public:
  explicit group_allocator_source(Allocator allocator) : allocator_(std::move(allocator)) {}

  raw_view allocate(std::size_t index, element_info /*element*/, const shape& extents) override {
    view_ = allocator_(index, extents);
    return raw_view_of(view_);
  }

  void take() override {}

 private:
  Allocator allocator_;
  any_view view_;
};

/// Holds a byte string while it is sent, and gathers all ranks' strings, joined.
template <class Result>
class bytes_source final : public counting_source<result_source<Result>> {
 public:
  explicit bytes_source(std::string own) : own_(new sent) {
    own_->text = std::move(own);
    own_->view = tensor_view(own_->text);
  }

  /// Stays valid when the source moves.
  [[nodiscard]] const tensor_view<char>& input() const { return own_->view; }

  raw_view allocate(std::size_t /*index*/, element_info /*element*/,
                    const shape& extents) override {
    joined_.resize(extents[0]);
    view_ = tensor_view(joined_);
    return erase_type<with_kernels::no>(view_);
  }

  Result take() override {
    if constexpr (std::same_as<Result, std::string>) {
      return std::move(joined_);
    } else {
      Result parts;
      std::size_t first = 0;
      for (const std::size_t length : this->rows_) {
        parts.emplace_back(joined_, first, length);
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

  owned<sent> own_;
  std::string joined_;
  tensor_view<char> view_;
};

class join_source final : public result_source<int> {
 public:
  int take() override { return last_joined; }
};

using set_up_action = function_ref<void(transfer_context&)>;

/// A set-up call, which runs its action on the driver.
class action_source final : public result_source<void> {
 public:
  explicit action_source(set_up_action action) : action_(action) {}

  [[gnu::cold]] void perform(transfer_context& context) override { action_(context); }
  void take() override {}

 private:
  set_up_action action_;
};

}  // namespace detail
}  // namespace hvcore
