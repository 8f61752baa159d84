// The control exchange on a network: a non-blocking allreduce of the ranks' negotiation messages.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/detail/control/control_channel.hpp>
#include <hvcore/detail/negotiation/message.hpp>
#include <hvcore/detail/os/backoff.hpp>

namespace hvcore::detail::control {

/// Returns the eager limit between hosts. Every rank receives the eager payloads of all others.
/// While those fit in one burst of TCP segments, they cost less than a transfer's further steps.
inline std::size_t eager_limit_between_hosts(int ranks) {
  constexpr std::size_t burst = std::size_t{60} << 10;
  return burst / static_cast<std::size_t>(std::max(ranks - 1, 1));
}

/// Merges one message from every rank by recursive doubling. In each of about log2(ranks) steps,
/// two partners send each other what they have merged so far.
///
/// The collectives of MPI or Gloo cannot do this job. The messages vary in length, and a rank that
/// has nothing new to say must be able to see that another rank has started an exchange.
template <message_transport Transport>
class exchange {
 public:
  explicit exchange(control_channel<Transport>& channel) : channel_(channel) {
    std::vector<int> everyone(static_cast<std::size_t>(channel.size()));
    std::iota(everyone.begin(), everyone.end(), 0);
    plan_steps(everyone);
  }

  /// Limits later exchanges to `delegates`; see delegating_backend. From then on poll() does not
  /// end an exchange, and every rank must call end() itself.
  void delegate_to(std::span<const int> delegates) {
    plan_steps(delegates);
    is_delegated_ = true;
    passes_result_on_ = delegates.size() < static_cast<std::size_t>(channel_.size());
  }

  /// Returns the ranks that this rank swaps messages with.
  [[nodiscard]] std::vector<int> partners() const {
    std::vector<int> ranks;
    for (const step& each : steps_) {
      if (each.does == action::swap) {
        ranks.push_back(each.partner);
      }
    }
    return ranks;
  }

  /// Tells the other ranks that this one leaves; see control_channel::leave().
  [[gnu::cold]] void leave(const failure* cause, const std::vector<int>& close_recipients) {
    // Leaving in the middle of an exchange needs an abort message. A close message would not stop a
    // partner that already has this rank's message for the exchange.
    const failure left = rank_left(channel_.rank());
    channel_.leave(cause == nullptr && is_open_ ? &left : cause, close_recipients);
  }

  /// Sets the rank that is reported as the last arrival if others have to wait for this one.
  void speak_for(int rank) { spoken_for_ = rank; }

  void start(const_bytes message) {
    merged_.assign(message.begin(), message.end());
    last_arrival_ = spoken_for_;
    is_open_ = true;
    begin_step(0);
  }

  /// Takes as many steps as it can without waiting. The result is empty until all are done.
  exchange_result poll() {
    while (current_ < steps_.size()) {
      if (!try_finish_step(steps_[current_])) {
        return {};
      }
      begin_step(current_ + 1);
    }
    if (!channel_.sends_are_complete()) {
      return {};
    }
    if (!is_delegated_) {
      end();
    } else if (passes_result_on_) {
      // A delegate must not pass on the result of an exchange that some rank has aborted.
      channel_.check_for_abort();
    }
    result_ = merged_;
    return {std::span(&result_, 1), last_arrival_ == spoken_for_ ? -1 : last_arrival_};
  }

  /// Ends the exchange, or throws if a rank has aborted it.
  void end() {
    channel_.check_for_abort();
    channel_.finish_operation();
    is_open_ = false;
  }

  /// Returns the rank whose message this rank is waiting for, or -1.
  [[nodiscard]] int awaited_partner() const {
    return is_open_ && current_ < steps_.size() ? steps_[current_].partner : -1;
  }

  /// Returns whether this rank has started an exchange that has not ended.
  [[nodiscard]] bool is_open() const { return is_open_; }

  /// Returns how long to sleep before the next poll, for a transport that cannot wake a sleeper.
  seconds next_pause() { return pause_.next(); }

 private:
  enum class action : std::uint8_t { swap, send_result, receive_result };

  struct step {
    int partner;
    action does;
  };

  /// A partner counts as late once this many polls have missed its message. Fewer prove nothing,
  /// since a message that has already arrived may take a few polls to find.
  static constexpr int misses_until_late = 8;

  /// Recursive doubling needs a power of two. If there are `surplus` members more than that, the
  /// first 2 * surplus members form pairs. The odd member of a pair takes part for both, and sends
  /// the result to the even one.
  void plan_steps(std::span<const int> members) {
    steps_.clear();
    const auto self = static_cast<std::size_t>(index_of(channel_.rank(), members));
    if (self == members.size()) {
      return;
    }
    const std::size_t power_of_two = std::bit_floor(members.size());
    const std::size_t surplus = members.size() - power_of_two;
    const bool is_paired = self < 2 * surplus;
    const bool is_odd = self % 2 == 1;
    if (is_paired) {
      steps_.push_back({members[self ^ 1], action::swap});
    }
    if (!is_paired || is_odd) {
      const std::size_t position = is_paired ? self / 2 : self - surplus;
      for (std::size_t distance = 1; distance < power_of_two; distance *= 2) {
        const std::size_t other = position ^ distance;
        const std::size_t partner = other < surplus ? 2 * other + 1 : other + surplus;
        steps_.push_back({members[partner], action::swap});
      }
    }
    if (is_paired) {
      steps_.push_back({members[self ^ 1], is_odd ? action::send_result : action::receive_result});
    }
  }

  /// Sends the step's message, if it has one. The message ends with the rank that its sender waited
  /// for last, so that a late rank is known even to those who waited for it indirectly.
  void begin_step(std::size_t index) {
    current_ = index;
    misses_ = 0;
    pause_.reset();
    if (index < steps_.size() && steps_[index].does != action::receive_result) {
      const std::size_t size = merged_.size();
      merged_.resize(size + sizeof(last_arrival_));
      store_unaligned(merged_.data() + size, last_arrival_);
      channel_.send(merged_, steps_[index].partner);
      merged_.resize(size);
    }
  }

  bool try_finish_step(const step& current) {
    if (current.does == action::send_result) {
      return true;
    }
    const std::optional<const_bytes> whole = channel_.try_receive(current.partner);
    if (!whole) {
      misses_ = std::min(misses_ + 1, misses_until_late);
      return false;
    }
    const const_bytes message = whole->first(whole->size() - std::min(whole->size(), sizeof(int)));
    if (!is_well_formed(message, channel_.size()) ||
        load_unaligned<int>(whole->data() + message.size()) >= channel_.size()) {
      raise<backend_error>({"a control message from rank ", current.partner, " is malformed"});
    }
    if (misses_ == misses_until_late) {
      last_arrival_ = load_unaligned<int>(whole->data() + message.size());
    }
    if (current.does == action::receive_result) {
      merged_.assign(message.begin(), message.end());
    } else {
      merge_messages(merged_, message, scratch_);
      std::swap(merged_, scratch_);
    }
    return true;
  }

  control_channel<Transport>& channel_;
  std::vector<step> steps_;
  bool is_delegated_ = false;
  bool passes_result_on_ = false;
  int spoken_for_ = channel_.rank();

  bool is_open_ = false;
  std::size_t current_ = 0;
  int misses_ = 0;
  int last_arrival_ = -1;
  backoff pause_;
  std::vector<std::byte> merged_;  // The merge of all messages that this rank has seen so far.
  std::vector<std::byte> scratch_;
  const_bytes result_;
};

}  // namespace hvcore::detail::control
