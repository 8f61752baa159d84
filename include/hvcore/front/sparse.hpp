#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/front/calls.hpp>
#include <hvcore/front/sources.hpp>
#include <hvcore/results.hpp>

namespace hvcore::detail {

/// Gathers every rank's indices and rows, then adds up the rows of each index in rank order.
template <class Index, class T>
class sparse_source final : public owning_group_source<sparse_rows<Index, T>> {
 public:
  explicit sparse_source(const sparse_allreduce_options& options)
      : averages_(options.op == reduce_op::average),
        rule_{.prescale = options.prescale, .postscale = options.postscale} {}

  sparse_rows<Index, T> take() override {
    const any_tensor& all_indices = this->tensors_[0];
    const any_tensor& all_rows = this->tensors_[1];
    const std::span indices(static_cast<const Index*>(all_indices.data()), all_indices.size());
    std::vector<std::size_t> order(indices.size());
    for (std::size_t position = 0; position < order.size(); ++position) {
      order[position] = position;
    }
    std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
      return std::pair(indices[a], a) < std::pair(indices[b], b);
    });

    sparse_rows<Index, T> result;
    for (const std::size_t position : order) {
      if (result.indices.empty() || result.indices.back() != indices[position]) {
        result.indices.push_back(indices[position]);
      }
    }
    result.rows = tensor<T>(with_rows(all_rows.extents(), result.indices.size()));

    rule_.divisor = averages_ ? this->averaged_ranks : 1;
    const std::size_t length = row_length(all_rows.extents());
    const auto* const rows = static_cast<const std::byte*>(all_rows.data());
    std::vector<const std::byte*> terms;
    auto next = order.begin();
    for (std::size_t row = 0; row < result.indices.size(); ++row) {
      for (terms.clear(); next != order.end() && indices[*next] == result.indices[row]; ++next) {
        terms.push_back(rows + *next * length * sizeof(T));
      }
      auto* const sum = reinterpret_cast<std::byte*>(result.rows.data() + row * length);
      reduce_elements<T>(rule_, terms, std::span(&sum, 1), length);
    }
    return result;
  }

 private:
  bool averages_;
  reduce_rule rule_;
};

/// A sparse allreduce travels as a grouped allgather of the indices and the rows.
class sparse_call {
 public:
  template <class Index, class T>
  sparse_call(const tensor_view<Index>& indices, const tensor_view<T>& rows,
              const sparse_allreduce_options& options)
      : views_{calls::input(indices)[0], calls::reduced_input(rows)[0]},
        objection_(object_to(indices.extents(), rows.extents(), options.op)),
        options_(options) {}

  /// Refers to this object.
  [[nodiscard]] call get() const {
    call made =
        calls::reducing(collective::sparse_allreduce, &run_allgather,
                        view_list::of<with_kernels::no>(views_.data(), views_.size()), options_);
    made.objection = objection_;
    return made;
  }

 private:
  static text object_to(const shape& indices, const shape& rows, reduce_op op) {
    if (op != reduce_op::sum && op != reduce_op::average) {
      return concat({"op is ", to_string(op),
                     "; rows that a rank leaves out count as zeros, so it ",
                     "must be sum or average"});
    }
    if (indices.size() != 1 || rows.empty() || rows[0] != indices[0]) {
      return concat({"there must be one index for each row, but the shapes are ",
                     shape_text(indices), " and ", shape_text(rows)});
    }
    return {};
  }

  std::array<raw_view, 2> views_;
  text objection_;
  const sparse_allreduce_options& options_;
};

}  // namespace hvcore::detail
