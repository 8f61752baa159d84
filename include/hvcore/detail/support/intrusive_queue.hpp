// A queue whose nodes hold their own links.
#pragma once

#include <utility>

#include <hvcore/detail/support/build_mode.hpp>

namespace hvcore::detail {

/// A first-in, first-out queue linked through the member `Next` of its nodes. It owns nothing and
/// never allocates.
template <class Node, Node* Node::* Next>
class intrusive_queue {
 public:
  [[nodiscard]] bool empty() const { return first_ == nullptr; }

  [[nodiscard]] Node& front() const { return *first_; }

  void push(Node& node) {
    node.*Next = nullptr;
    (empty() ? first_ : last_->*Next) = &node;
    last_ = &node;
  }

  /// Returns null if the queue is empty.
  Node* pop() { return empty() ? nullptr : std::exchange(first_, first_->*Next); }

  /// Moves every node of `other` to the end of this queue.
  void splice(intrusive_queue& other) {
    if (!other.empty()) {
      (empty() ? first_ : last_->*Next) = std::exchange(other.first_, nullptr);
      last_ = other.last_;
    }
  }

  void clear() { first_ = nullptr; }

 private:
  Node* first_ = nullptr;
  Node* last_ = nullptr;
};

}  // namespace hvcore::detail
