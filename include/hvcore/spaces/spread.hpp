#pragma once

#include <cstddef>

#include <hvcore/support/buffer.hpp>
#include <hvcore/support/bytes.hpp>

namespace hvcore::detail {

/// Some parties, numbered from 0, of which the root has what the others want.
struct spread_plan {
  std::size_t parties;
  std::size_t self;
  std::size_t root;
  std::size_t longest;  ///< The same for all, and at least the data's length.
};

/// A broadcast from alltoalls: `swap(send_to(party), receive_from(party), largest)`. The root deals
/// long data out, and the others pass their parts round, so that none sends it more than once.
template <class Swap>
void spread(mutable_bytes data, const spread_plan& plan, const Swap& swap) {
  constexpr std::size_t most_sent_whole = 16 << 10;
  const bool deals = plan.parties > 2 && plan.longest > most_sent_whole;
  const std::size_t piece =
      deals ? round_up(divide_up(plan.longest, plan.parties - 1), cache_line) : plan.longest;
  const auto part_of = [&](std::size_t party, bool is_moved) {
    const std::size_t index = party - (party > plan.root ? 1 : 0);
    return window(data, deals ? index * piece : 0, is_moved && party != plan.root ? piece : 0);
  };
  const bool is_root = plan.self == plan.root;
  swap([&](std::size_t party) { return part_of(party, is_root); },
       [&](std::size_t party) { return part_of(plan.self, party == plan.root); }, piece);
  if (deals) {
    const auto is_peer = [&](std::size_t party) {
      return !is_root && party != plan.root && party != plan.self;
    };
    swap([&](std::size_t party) { return part_of(plan.self, is_peer(party)); },
         [&](std::size_t party) { return part_of(party, is_peer(party)); }, piece);
  }
}

}  // namespace hvcore::detail
