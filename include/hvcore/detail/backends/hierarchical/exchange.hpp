// The exchange of control messages in a hierarchy.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <hvcore/detail/bootstrap/host_layout.hpp>
#include <hvcore/detail/os/backoff.hpp>
#include <hvcore/detail/os/clock.hpp>
#include <hvcore/detail/transport/transport.hpp>

namespace hvcore::detail::hierarchical {

/// Runs an exchange in three stages, so that only one message for each host crosses the network:
///
/// 1. The ranks of a host exchange their messages.
/// 2. The host's leader, which is its lowest rank, merges them and exchanges the result with the
///    other leaders.
/// 3. The leader distributes the outcome on its host by further local exchanges. It needs more than
///    one if the outcome is longer than a local message may be.
///
/// With a single host, the first stage is the whole exchange. For a rank that is alone on its host,
/// the second is.
class exchange {
 public:
  /// `local` must deliver all messages unmerged and in rank order. `cross` must wrap a
  /// delegating_backend.
  exchange(transport& local, transport& cross, const host_layout& hosts)
      : local_(local), cross_(cross), hosts_(hosts) {}

  void start(const_bytes message) {
    if (is_alone_on_host_) {
      cross_.speak_for(hosts_.rank());
      cross_.start_exchange(message);
      enter(stage::inter_host);
      return;
    }
    local_.start_exchange(message);
    enter(stage::intra_host);
    started_at_ = clock::now();
  }

  exchange_result poll() {
    if (is_alone_on_host_) {
      return poll_alone();
    }
    if (stage_ == stage::intra_host) {
      const exchange_result gathered = local_.poll_exchange();
      if (gathered.messages.empty()) {
        return {};
      }
      if (hosts_.host_count() == 1) {
        enter(stage::closed);
        return gathered;
      }
      finish_intra_host(gathered);
    }
    if (stage_ == stage::inter_host && !poll_inter_host()) {
      return {};
    }
    if (!poll_distribution()) {
      return {};
    }
    enter(stage::closed);
    result_ = outcome_;
    return {std::span(&result_, 1), last_arrival_};
  }

  bool is_requested() {
    return (!is_alone_on_host_ && local_.exchange_requested()) ||
           (is_delegate() && cross_.exchange_requested());
  }

  /// A thread can sleep on only one level, but news or a failure may come from either. So it sleeps
  /// on the level that it is waiting for, and checks the other one afterwards.
  void idle(seconds limit) {
    // A rank has to answer the liveness probes of the cross transport this soon.
    constexpr seconds probe_interval(0.05);
    if (hosts_.host_count() == 1) {
      // The cross transport has seen no exchange, so it would take any rank that leaves for lost.
      local_.idle(limit);
    } else if (is_alone_on_host_) {
      cross_.idle(limit);
    } else if (stage_ == stage::inter_host) {
      cross_.idle(limit);
      local_.check_peers();
    } else {
      // Between exchanges, a leader polls for another host's request, which cannot wake it.
      const bool polls_other_hosts = stage_ == stage::closed && is_leader();
      local_.idle(std::min(limit, polls_other_hosts ? pause_.next() : probe_interval));
      cross_.idle(seconds::zero());
    }
  }

  std::vector<int> absent_ranks() {
    if (hosts_.host_count() == 1) {
      return local_.absent_ranks();
    }
    if (stage_ == stage::distributing) {
      std::vector<int> on_this_host = local_.absent_ranks();
      // The leader is not to blame, since it may be waiting for another host.
      std::erase(on_this_host, hosts_.neighbours().front());
      if (!on_this_host.empty()) {
        return on_this_host;
      }
    }
    return cross_.absent_ranks();
  }

 private:
  enum class stage : std::uint8_t { closed, intra_host, inter_host, distributing };

  /// Precedes each piece of the outcome that the leader distributes.
  struct piece_header {
    std::uint32_t total;  ///< The length of the whole outcome.
    std::int32_t last_arrival;
  };

  [[nodiscard]] bool is_leader() const { return hosts_.local_rank() == 0; }
  [[nodiscard]] bool is_delegate() const { return is_leader() && hosts_.host_count() > 1; }

  void enter(stage next) {
    stage_ = next;
    pause_.reset();
  }

  void merge_all(std::span<const const_bytes> messages) {
    outcome_.assign(messages.front().begin(), messages.front().end());
    for (const const_bytes message : messages.subspan(1)) {
      merge_messages(outcome_, message, buffer_);
      outcome_.swap(buffer_);
    }
  }

  exchange_result poll_alone() {
    const exchange_result result = cross_.poll_exchange();
    if (result.messages.empty()) {
      return {};
    }
    // Unless they are merged, the messages are one for each host, and not one for each rank.
    result_ = result.messages.front();
    if (result.messages.size() > 1) {
      merge_all(result.messages);
      result_ = outcome_;
    }
    cross_.end_exchange();
    enter(stage::closed);
    return {std::span(&result_, 1), result.last_arrival};
  }

  void finish_intra_host(const exchange_result& gathered) {
    const int late = gathered.last_arrival;
    last_arrival_ = late >= 0 ? hosts_.neighbours()[static_cast<std::size_t>(late)] : -1;
    distributed_ = 0;
    if (is_leader()) {
      merge_all(gathered.messages);
      cross_.speak_for(late >= 0 ? last_arrival_ : hosts_.rank());
      cross_.start_exchange(outcome_);
      inter_host_since_ = clock::now();
      enter(stage::inter_host);
    } else {
      outcome_.clear();
      distribute_next_piece();
    }
  }

  /// Returns whether the leaders have finished their exchange.
  bool poll_inter_host() {
    const exchange_result merged = cross_.poll_exchange();
    if (merged.messages.empty()) {
      return false;
    }
    merge_all(merged.messages);
    // The straggler is taken from the stage that lasted longer.
    const bool was_longer = clock::now() - inter_host_since_ > inter_host_since_ - started_at_;
    remote_arrival_ = was_longer ? merged.last_arrival : -1;
    distribute_next_piece();
    return true;
  }

  /// Starts a local exchange in which the leader sends a piece, and the other ranks send nothing.
  void distribute_next_piece() {
    buffer_.clear();
    if (is_leader()) {
      const piece_header header{static_cast<std::uint32_t>(outcome_.size()), remote_arrival_};
      const const_bytes piece =
          window(const_bytes(outcome_), distributed_, max_message_size - sizeof(header));
      buffer_.resize(sizeof(header) + piece.size());
      store_unaligned(buffer_.data(), header);
      copy_bytes(buffer_.data() + sizeof(header), piece.data(), piece.size());
    }
    local_.start_exchange(buffer_);
    enter(stage::distributing);
  }

  /// Returns whether the whole outcome has arrived.
  bool poll_distribution() {
    for (exchange_result received = local_.poll_exchange(); !received.messages.empty();
         received = local_.poll_exchange()) {
      const auto header = load_unaligned<piece_header>(received.messages.front().data());
      const const_bytes piece = received.messages.front().subspan(sizeof(header));
      if (!is_leader()) {
        outcome_.insert(outcome_.end(), piece.begin(), piece.end());
      }
      distributed_ += piece.size();
      if (distributed_ == header.total) {
        last_arrival_ = header.last_arrival >= 0 ? header.last_arrival : last_arrival_;
        cross_.end_exchange();
        return true;
      }
      distribute_next_piece();
    }
    return false;
  }

  transport& local_;
  transport& cross_;
  const host_layout& hosts_;
  bool is_alone_on_host_ = hosts_.host_count() > 1 && hosts_.neighbours().size() == 1;

  stage stage_ = stage::closed;
  backoff pause_;
  clock::time_point started_at_{};
  clock::time_point inter_host_since_{};
  int last_arrival_ = -1;
  int remote_arrival_ = -1;
  std::size_t distributed_ = 0;     // The bytes of the outcome that have reached this host's ranks.
  std::vector<std::byte> outcome_;  // The merge of all messages that this rank has seen so far.
  std::vector<std::byte> buffer_;   // Holds the result of a merge, or an outgoing piece.
  const_bytes result_;
};

}  // namespace hvcore::detail::hierarchical
