// Sparse allreduce. The ranks gather all indices and rows, and each rank adds them up by itself.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include <hvcore/detail/api/calls.hpp>
#include <hvcore/detail/api/outputs.hpp>
#include <hvcore/detail/os/float_mode.hpp>
#include <hvcore/detail/support/order.hpp>
#include <hvcore/results.hpp>

namespace hvcore::detail {

/// Says which gathered rows add up to which row of the result. `row_sums` explains the lists.
template <class Index>
struct coalescing {
  explicit coalescing(std::span<const Index> gathered) : order(sorted_order(keys_of(gathered))) {
    for (std::size_t place = 0; place < order.size(); ++place) {
      if (indices.empty() || indices.back() != gathered[order[place]]) {
        indices.push_back(gathered[order[place]]);
        starts.push_back(place);
      }
    }
    starts.push_back(order.size());
  }

  std::vector<std::size_t> order;
  std::vector<std::size_t> starts;
  std::vector<Index> indices;

 private:
  /// Converts the indices to signed keys that are in the same order.
  static std::vector<std::int64_t> keys_of(std::span<const Index> gathered) {
    constexpr std::uint64_t sign_flip = std::is_signed_v<Index> ? 0 : std::uint64_t{1} << 63;
    std::vector<std::int64_t> keys(gathered.size());
    for (std::size_t i = 0; i < keys.size(); ++i) {
      keys[i] = static_cast<std::int64_t>(static_cast<std::uint64_t>(gathered[i]) ^ sign_flip);
    }
    return keys;
  }
};

/// Does for host memory what device::sum_rows_now() does.
inline void sum_rows_on_host(const reduction& how, const row_sums& job) {
  const standard_float_mode for_the_kernels;
  const std::size_t row_size = job.row_length * how.element.size;
  std::vector<const std::byte*> terms;
  for (std::size_t row = 0; row + 1 < job.starts.size(); ++row) {
    terms.clear();
    for (std::size_t place = job.starts[row]; place < job.starts[row + 1]; ++place) {
      terms.push_back(job.rows + job.order[place] * row_size);
    }
    std::byte* const sum = job.output + row * row_size;
    how.kernel(how.rule, terms, {&sum, 1}, job.row_length);
  }
}

/// Gathers every rank's indices and rows, then adds up the rows of each index in rank order.
template <class Index, class Result>
class sparse_summation : public owning_group_output<Result> {
 public:
  /// `kernels` are those of the rows' type. They may be null if the rows are on the GPU.
  sparse_summation(const sparse_allreduce_options& options, const kernel_set* kernels)
      : averages_(options.op == reduce_op::average),
        rule_{.prescale = options.prescale, .postscale = options.postscale},
        kernels_(kernels) {
    this->reads_outputs = true;
  }

 protected:
  /// Returns the distinct indices in ascending order, and the sum for each.
  std::pair<any_tensor, any_tensor> take_sums() {
    const any_tensor& all_rows = this->tensors_[1];
    std::vector<Index> gathered(this->tensors_[0].size());
    copy(gathered.data(), this->tensors_[0].data(), gathered.size() * sizeof(Index));
    const coalescing<Index> plan(gathered);

    any_tensor indices = make(element_of<Index>, plan.indices.size());
    any_tensor sums = make(all_rows.element(), with_rows(all_rows.extents(), plan.indices.size()));
    copy(indices.data(), plan.indices.data(), plan.indices.size() * sizeof(Index));
    rule_.divisor = averages_ ? this->averaged_ranks : 1;
    const row_sums job{static_cast<const std::byte*>(all_rows.data()),
                       row_length(all_rows.extents()), plan.order, plan.starts,
                       static_cast<std::byte*>(sums.data())};
    if (this->gpu != nullptr) {
      this->gpu->sum_rows_now({sums.element(), rule_}, job);
    } else {
      sum_rows_on_host({sums.element(), rule_, kernels_->reduce}, job);
    }
    return {std::move(indices), std::move(sums)};
  }

 private:
  any_tensor make(element_info element, const shape& extents) {
    if (this->gpu == nullptr) {
      return {element, extents};
    }
    const std::size_t size = element_count(extents, element.size) * element.size;
    any_tensor made(element, extents, this->gpu->allocate_now(size));
    made.free_on(this->stream);
    return made;
  }

  void copy(void* to, const void* from, std::size_t size) {
    if (this->gpu != nullptr) {
      this->gpu->copy_now(to, from, size);
    } else {
      copy_bytes(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), size);
    }
  }

  bool averages_;
  reduce_rule rule_;
  const kernel_set* kernels_;
};

template <class Index, class T, class Space>
class sparse_output final : public sparse_summation<Index, sparse_rows<Index, T, Space>> {
 public:
  explicit sparse_output(const sparse_allreduce_options& options)
      : sparse_output::sparse_summation(options, host_kernels()) {}

  sparse_rows<Index, T, Space> take() override {
    auto [indices, sums] = this->take_sums();
    return {tensor<Index, Space>(std::move(indices)), tensor<T, Space>(std::move(sums))};
  }

 private:
  static const kernel_set* host_kernels() {
    if constexpr (is_device_space<Space>) {
      return nullptr;
    } else {
      return kernels_for<T>();
    }
  }
};

/// Makes the call, which is in effect a grouped allgather of the indices and the rows.
class sparse_call {
 public:
  sparse_call(const view_list& indices, const view_list& rows,
              const sparse_allreduce_options& options)
      : views_{indices[0], rows[0]},
        validation_error_(
            validate(views_[0].where->extents(), views_[1].where->extents(), options.op)),
        options_(options) {}

  /// The call refers to this object.
  [[nodiscard]] call get() const {
    call made = calls::make<collective::sparse_allreduce>(
        view_list::of<with_kernels::no>(views_.data(), views_.size()), options_);
    made.validation_error = validation_error_;
    return made;
  }

 private:
  static std::string validate(const shape& indices, const shape& rows, reduce_op op) {
    if (op != reduce_op::sum && op != reduce_op::average) {
      return concat({"op is ", to_string(op),
                     "; rows that a rank leaves out count as zeros, so it must be sum or average"});
    }
    if (indices.size() != 1 || rows.empty() || rows[0] != indices[0]) {
      return concat({"there must be one index for each row, but the shapes are ",
                     shape_text(indices), " and ", shape_text(rows)});
    }
    return {};
  }

  std::array<raw_view, 2> views_;
  std::string validation_error_;
  const sparse_allreduce_options& options_;
};

}  // namespace hvcore::detail
