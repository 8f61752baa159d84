#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/spaces/data_link.hpp>
#include <hvcore/spaces/workspace.hpp>

namespace hvcore::detail::hierarchy {

/// Reduces arrays that lie at equal distances.
class spaced_reducer {
 public:
  struct spacing {
    std::size_t count;
    std::size_t stride;  ///< In bytes.
  };

  void reduce(workspace& work, const reduction& how, const_bytes first, spacing arrays,
              std::byte* output) {
    if (first.empty()) {
      return;
    }
    inputs_.resize(arrays.count);
    for (std::size_t index = 0; index < arrays.count; ++index) {
      inputs_[index] = first.data() + index * arrays.stride;
    }
    work.reduce(how, inputs_, output, first.size() / how.element.size);
  }

 private:
  std::vector<const std::byte*> inputs_;
};

/// Some ranks of a link that deal with each other, numbered from 0. Every rank of the link makes
/// each call, for its own circle; that may have no members.
class circle {
 public:
  circle(data_link& link, std::size_t link_size, std::vector<int> members)
      : link_(link), members_(std::move(members)), sends_(link_size), receives_(link_size) {}

  /// All of a link's ranks.
  circle(data_link& link, std::size_t link_size)
      : circle(link, link_size, std::vector<int>(link_size)) {
    std::iota(members_.begin(), members_.end(), 0);
  }

  [[nodiscard]] std::size_t size() const { return members_.size(); }

  /// An alltoall of `send_to(member)` and `receive_from(member)`.
  template <class SendTo, class ReceiveFrom>
  void swap(SendTo send_to, ReceiveFrom receive_from, std::size_t largest) {
    list(send_to, receive_from);
    link_.alltoall(sends_, receives_, largest);
  }

  template <class SendTo, class ReceiveFrom>
  void start_swap(SendTo send_to, ReceiveFrom receive_from, std::size_t largest) {
    list(send_to, receive_from);
    link_.start_alltoall(sends_, receives_, largest);
  }

  void finish_swap() { link_.finish_alltoall(); }

  /// For all of a link's ranks, as segment_reducing_backend has it. Unless the link has that too,
  /// `incoming` holds this rank's shard once for each.
  void reducescatter(workspace& work, const reduction& how, std::span<const const_bytes> shards,
                     std::size_t self, std::byte* incoming, std::byte* output) {
    if (link_.reduces_segments()) {
      return link_.reducescatter(how, shards, output);
    }
    swap_and_reduce(work, how, shards, self, incoming, output);
  }

  void swap_and_reduce(workspace& work, const reduction& how, std::span<const const_bytes> shards,
                       std::size_t self, std::byte* incoming, std::byte* output) {
    const std::size_t own = shards[self].size();
    swap([&](std::size_t member) { return shards[member]; },
         [&](std::size_t member) { return mutable_bytes(incoming + member * own, own); },
         std::ranges::max(shards, {}, &const_bytes::size).size());
    sum_.reduce(work, how, {incoming, own}, {size(), own}, output);
  }

 private:
  template <class SendTo, class ReceiveFrom>
  void list(SendTo send_to, ReceiveFrom receive_from) {
    for (std::size_t member = 0; member < size(); ++member) {
      sends_[static_cast<std::size_t>(members_[member])] = send_to(member);
      receives_[static_cast<std::size_t>(members_[member])] = receive_from(member);
    }
  }

  data_link& link_;
  std::vector<int> members_;
  std::vector<const_bytes> sends_;
  std::vector<mutable_bytes> receives_;
  spaced_reducer sum_;
};

}  // namespace hvcore::detail::hierarchy
