// Results that have more than one part.
#pragma once

#include <cstddef>
#include <vector>

#include <hvcore/tensor.hpp>

namespace hvcore {

template <class T>
struct alltoall_result {
  tensor<T> values;                 ///< The rows from rank 0, then those from rank 1, and so on.
  std::vector<std::size_t> splits;  ///< How many came from each rank.
};

/// Some rows of a larger tensor.
template <class Index, class T>
struct sparse_rows {
  std::vector<Index> indices;  ///< Ascending, each once.
  tensor<T> rows;              ///< One for each index.
};

}  // namespace hvcore
