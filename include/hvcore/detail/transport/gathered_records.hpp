// An allgather of strings whose lengths differ. It allocates, so it serves set-up and diagnostics
// and is never part of a steady step.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/detail/transport/collective_ops.hpp>

namespace hvcore::detail {

/// One string from every rank, in rank order.
class gathered_records {
 public:
  /// Contributes `own` and collects the others. All ranks of `host`, which must work on host
  /// memory, construct theirs together.
  [[gnu::cold]] gathered_records(collective_ops& host, std::string_view own)
      : offsets_(host.ranks() + 1) {
    host.allgather_evenly(bytes_of(own.size()), reinterpret_cast<std::byte*>(&offsets_[1]));
    for (std::size_t rank = 0; rank < host.ranks(); ++rank) {
      offsets_[rank + 1] += offsets_[rank];
    }
    text_.resize(offsets_.back());
    host.allgather(bytes_in(own), reinterpret_cast<std::byte*>(text_.data()), offsets_);
  }

  [[nodiscard]] int size() const { return static_cast<int>(offsets_.size()) - 1; }

  std::string_view operator[](int rank) const {
    const auto index = static_cast<std::size_t>(rank);
    return {text_.data() + offsets_[index], offsets_[index + 1] - offsets_[index]};
  }

 private:
  std::vector<std::size_t> offsets_;
  std::string text_;
};

}  // namespace hvcore::detail
