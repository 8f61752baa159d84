// Results that have more than one part.
#pragma once

#include <cstddef>
#include <vector>

#include <hvcore/tensor.hpp>

namespace hvcore {

template <class T, class Space = host_space>
struct alltoall_result {
  tensor<T, Space> values;          ///< The rows from rank 0, then those from rank 1, and so on.
  std::vector<std::size_t> splits;  ///< How many came from each rank.
};

/// Some rows of a larger tensor.
template <class Index, class T, class Space = host_space>
struct sparse_rows {
  tensor<Index, Space> indices;  ///< Ascending, each once.
  tensor<T, Space> rows;         ///< One for each index.
};

}  // namespace hvcore
