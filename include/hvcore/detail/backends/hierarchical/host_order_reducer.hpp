// The reduction of all ranks' inputs on one rank, in the order in which a hierarchy reduces them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <hvcore/detail/backends/hierarchical/stages.hpp>
#include <hvcore/detail/bootstrap/host_layout.hpp>
#include <hvcore/detail/transport/workspace.hpp>

namespace hvcore::detail::hierarchical {

/// Does all the arithmetic that a two-level reduction spreads over the ranks. A result then has the
/// same bits whether its inputs were reduced on their hosts, or arrived as eager payloads.
class host_order_reducer {
 public:
  host_order_reducer(workspace& work, const host_layout& hosts)
      : work_(work),
        hosts_(hosts),
        most_on_a_host_(hosts.most_on_a_host()),
        of_one_host_(hosts.size()),
        partials_(hosts.host_count()) {}

  /// `inputs` lists one array for each rank. This uses the scratch memory `incoming`.
  void reduce(const reduction& how, std::span<const std::byte* const> inputs, std::byte* output,
              std::size_t count) {
    if (most_on_a_host_ == 1 || needs_one_level(how)) {
      return work_.reduce(how, inputs, output, count);
    }
    const stages plan(how);
    for (std::size_t first = 0; first < count; first += longest_pass) {
      const std::size_t offset = first * how.element.size;
      reduce_pass(plan, inputs, offset, output + offset, std::min(longest_pass, count - first));
    }
  }

 private:
  /// The most elements that are reduced at once. It bounds the scratch memory.
  static constexpr std::size_t longest_pass = std::size_t{1} << 18;

  void reduce_pass(const stages& plan, std::span<const std::byte* const> inputs, std::size_t offset,
                   std::byte* output, std::size_t count) {
    const std::size_t size = count * plan.inter_host.element.size;
    const std::size_t arrays = partials_.size() + (plan.widens() ? most_on_a_host_ : 0);
    std::byte* const partials = work_.reserve(scratch::incoming, arrays * size);
    for (std::size_t host = 0; host < partials_.size(); ++host) {
      of_one_host_.clear();
      for (const int rank : hosts_.ranks_on(host)) {
        const std::byte* input = inputs[static_cast<std::size_t>(rank)] + offset;
        if (plan.widens()) {
          std::byte* const wide = partials + (partials_.size() + of_one_host_.size()) * size;
          work_.convert(copy_direction::gather, plan.widening, input, wide, count);
          input = wide;
        }
        of_one_host_.push_back(input);
      }
      work_.reduce(plan.intra_host, of_one_host_, partials + host * size, count);
      partials_[host] = partials + host * size;
    }
    work_.reduce(plan.inter_host, partials_, plan.widens() ? partials : output, count);
    if (plan.widens()) {
      work_.convert(copy_direction::scatter, plan.narrowing, partials, output, count);
    }
  }

  workspace& work_;
  const host_layout& hosts_;
  std::size_t most_on_a_host_;
  std::vector<const std::byte*> of_one_host_;
  std::vector<const std::byte*> partials_;  // One for each host.
};

}  // namespace hvcore::detail::hierarchical
