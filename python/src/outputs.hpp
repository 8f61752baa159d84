// The output allocators that only Python needs.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/hvcore.hpp>

namespace hvcore::python {

/// Gives each tensor of a grouped call the output that the caller has passed for it.
struct listed_outputs {
  any_view operator()(std::size_t index, const shape& /*extents*/) const { return views[index]; }

  std::vector<any_view> views;
};

/// Says that a rank of an alltoall sends another number of elements than its receiver expects.
inline std::string describe_wrong_size(std::size_t sender, std::size_t sent, std::size_t receiver,
                                       std::size_t expected) {
  return detail::concat({"ranks disagree about an alltoall: rank ", sender, " sends shape [", sent,
                         "] to rank ", receiver, ", which expects shape [", expected, "]"});
}

/// Serves an alltoall into the caller's view. If other numbers of rows arrive than are `expected`,
/// the view stays untouched, and this rank gets a mismatch_error.
class checked_alltoall_output final
    : public detail::counting_output<detail::typed_output<std::vector<std::size_t>>> {
 public:
  /// If `expected` is empty, any numbers will do.
  checked_alltoall_output(const any_view& view, std::vector<std::size_t> expected, std::size_t rank)
      : view_(view), expected_(std::move(expected)), rank_(rank) {}

  detail::raw_view allocate(std::size_t /*index*/, element_info /*element*/,
                            const shape& /*extents*/) override {
    for (std::size_t sender = 0; sender < expected_.size(); ++sender) {
      if (rows_.at(sender) != expected_[sender]) {
        throw mismatch_error(describe_wrong_size(sender, rows_[sender], rank_, expected_[sender]));
      }
    }
    return raw_view_of(view_);
  }

  std::vector<std::size_t> take() override { return std::move(rows_); }

 private:
  any_view view_;
  std::vector<std::size_t> expected_;
  std::size_t rank_;
};

/// Serves a sparse allreduce. Its result is the indices and the rows.
template <class Index>
class any_sparse_output final : public detail::sparse_summation<Index, std::vector<any_tensor>> {
 public:
  using any_sparse_output::sparse_summation::sparse_summation;

  std::vector<any_tensor> take() override {
    auto [indices, sums] = this->take_sums();
    std::vector<any_tensor> both;
    both.push_back(std::move(indices));
    both.push_back(std::move(sums));
    return both;
  }
};

}  // namespace hvcore::python
