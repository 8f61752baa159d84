// Gathering a record from every rank: for set-up and for explanations, never for a steady step.
#pragma once

#include <cstddef>
#include <string_view>

#include <hvcore/engine/collectives/context.hpp>
#include <hvcore/support/function_ref.hpp>
#include <hvcore/support/lean_vector.hpp>

namespace hvcore::detail {

/// Every rank's record, in rank order.
class gathered_records {
 public:
  [[gnu::cold]] gathered_records(transfer_context& context, std::string_view own)
      : offsets_(context.ranks + 1) {
    context.allgather_evenly(bytes_of(own.size()), reinterpret_cast<std::byte*>(&offsets_[1]));
    for (std::size_t rank = 0; rank < context.ranks; ++rank) {
      offsets_[rank + 1] += offsets_[rank];
    }
    text_.resize(offsets_.back());
    context.host.link->allgather(bytes_in(own), reinterpret_cast<std::byte*>(text_.data()),
                                 offsets_);
  }

  [[nodiscard]] int size() const { return static_cast<int>(offsets_.size()) - 1; }

  std::string_view operator[](int rank) const {
    const auto index = static_cast<std::size_t>(rank);
    return {text_.data() + offsets_[index], offsets_[index + 1] - offsets_[index]};
  }

 private:
  lean_vector<std::size_t> offsets_;
  text text_;
};

/// Runs `attempt` and then tells all ranks how it went: a resource_error on one is thrown on all.
/// No rank returns before every rank has finished its attempt.
[[gnu::cold]] inline void succeed_or_fail_together(transfer_context& context,
                                                   function_ref<void()> attempt) {
  text own;
  try {
    attempt();
  } catch (const resource_error& problem) {
    own = problem.what();
  }
  const gathered_records problems(context, own);
  for (int rank = 0; rank < problems.size(); ++rank) {
    if (!problems[rank].empty()) {
      raise<resource_error>({"rank ", rank, ": ", problems[rank]});
    }
  }
}

}  // namespace hvcore::detail
