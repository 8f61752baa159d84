#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <hvcore/backends/gloo/courier.hpp>

namespace hvcore::detail::over_gloo {

/// Receives the control letters of one partner, on a thread of its own. A receive is always posted,
/// so a letter leaves its sender at once. One is its length and as much as fits in `head_size`, and
/// then any rest.
class letterbox {
 public:
  static constexpr std::size_t head_size = 32 << 10;

  letterbox(int sender, const connections& links, const network::lifelines& lines)
      : sender_(sender), links_(links), lines_(lines), thread_(start_helper([this] { run(); })) {}

  letterbox(const letterbox&) = delete;
  letterbox& operator=(const letterbox&) = delete;

  ~letterbox() {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
    if (posted_) {
      posted_->abortWaitRecv();
    }
  }

  static void send(courier& by, int rank, const_bytes body) {
    const std::uint64_t size = body.size();
    const auto whole = std::make_shared<std::vector<std::byte>>(sizeof(size) + body.size());
    store_unaligned(whole->data(), size);
    copy_bytes(whole->data() + sizeof(size), body.data(), body.size());
    by.send(rank, slot::letter_head, window(const_bytes(*whole), 0, head_size), whole);
    if (whole->size() > head_size) {
      by.send(rank, slot::letter_rest, const_bytes(*whole).subspan(head_size), whole);
    }
  }

  [[nodiscard]] bool has_letter() {
    const std::lock_guard lock(mutex_);
    return !letters_.empty();
  }

  bool take(std::vector<std::byte>& body) {
    const std::lock_guard lock(mutex_);
    if (letters_.empty()) {
      return false;
    }
    body = std::move(letters_.front());
    letters_.pop_front();
    return true;
  }

  /// Set once no more letters will be taken.
  [[nodiscard]] std::optional<breakage> broken() {
    const std::lock_guard lock(mutex_);
    return letters_.empty() ? broken_ : std::nullopt;
  }

 private:
  /// Returns false if this is being destroyed.
  bool post(slot in, mutable_bytes bytes) {
    const std::lock_guard lock(mutex_);
    if (!is_stopping_) {
      posted_ = links_.wrap(bytes);
      posted_->recv(sender_, static_cast<std::uint64_t>(in));
    }
    return !is_stopping_;
  }

  bool read_letter() {
    const auto size = load_unaligned<std::uint64_t>(head_.data());
    const const_bytes first = window(const_bytes(head_), sizeof(size), size);
    body_.assign(first.begin(), first.end());
    body_.resize(size);
    return size == first.size() ||
           (post(slot::letter_rest, mutable_bytes(body_).subspan(first.size())) &&
            posted_->waitRecv(for_ever));
  }

  void run() {
    bool is_whole = false;
    std::optional<breakage> problem;
    const auto deliver = [&] {
      const std::lock_guard lock(mutex_);
      if (std::exchange(is_whole, false)) {
        letters_.push_back(std::move(body_));
      }
      broken_ = problem;
      lines_.wake();
    };
    try {
      // Posting is a message too. If it came after the letter's delivery, it could reach a sender
      // that has finished and closed, whose host would then drop data that it has yet to send.
      while (post(slot::letter_head, head_)) {
        deliver();
        if (!posted_->waitRecv(for_ever) || !read_letter()) {
          return;
        }
        is_whole = true;
      }
    } catch (const std::exception& thrown) {
      problem = {sender_, thrown.what()};
      deliver();
    }
  }

  int sender_;
  const connections& links_;
  const network::lifelines& lines_;
  std::vector<std::byte> head_ = std::vector<std::byte>(head_size);
  std::vector<std::byte> body_;

  std::mutex mutex_;
  std::unique_ptr<buffer> posted_;  // Only the thread changes it.
  std::deque<std::vector<std::byte>> letters_;
  std::optional<breakage> broken_;
  bool is_stopping_ = false;
  joining_thread thread_;  // Last, so that it is joined first.
};

}  // namespace hvcore::detail::over_gloo
