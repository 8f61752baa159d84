#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>
#include <vector>

#include <hvcore/backend.hpp>
#include <hvcore/backends/mpi/post.hpp>
#include <hvcore/platform/clock.hpp>

namespace hvcore::detail::mpi {

/// The control exchange, by recursive doubling: about log2(ranks) times, partners swap what they
/// know and merge it. MPI's own collectives would not do, since messages vary in length and a rank
/// with nothing new to say must be able to see that another has begun.
class exchange {
 public:
  explicit exchange(post& mail) : post_(mail) {
    // The first 2 * surplus ranks pair up, and the odd one of each pair stands in for both.
    const int rank = mail.rank();
    const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(mail.size())));
    const int surplus = mail.size() - core;
    const bool paired = rank < 2 * surplus;
    if (paired) {
      add_step(rank ^ 1, role::swap);
    }
    if (!paired || rank % 2 == 1) {
      const int place = paired ? rank / 2 : rank - surplus;
      for (int distance = 1; distance < core; distance *= 2) {
        const int other = place ^ distance;
        add_step(other < surplus ? 2 * other + 1 : other + surplus, role::swap);
      }
    }
    if (paired) {
      add_step(rank ^ 1, rank % 2 == 1 ? role::tell : role::hear);
    }
  }

  /// The last call; see post::leave().
  [[gnu::cold]] void leave(const failure* notice, seconds patience) {
    post_.adopt(std::move(received_));
    for (step& each : steps_) {
      post_.adopt(std::move(each.sent));
    }
    // A goodbye would not stop a rank that already has this round's message.
    const failure left = rank_left(post_.rank());
    post_.leave(notice == nullptr && open_ ? &left : notice, partners_, patience);
  }

  void start(const_bytes message) {
    known_.assign(message.begin(), message.end());
    last_arrival_ = post_.rank();
    open_ = true;
    begin_step(0);
  }

  exchange_result poll() {
    while (current_ < steps_.size()) {
      if (!finish_step(steps_[current_])) {
        return {};
      }
      begin_step(current_ + 1);
    }
    // A long message moves only while its sender polls, so see all of them off.
    if (!std::all_of(steps_.begin(), steps_.end(), [](step& s) { return s.sent.is_done(); })) {
      return {};
    }
    post_.check_notices();
    post_.finish_step();
    open_ = false;
    result_ = known_;
    return {std::span(&result_, 1), last_arrival_ == post_.rank() ? -1 : last_arrival_};
  }

  /// MPI has no wait with a time limit. Pauses grow with the silence, which bounds both the
  /// processor time spent and the delay added.
  seconds next_pause() {
    const clock::time_point now = clock::now();
    if (quiet_since_ == clock::time_point{}) {
      quiet_since_ = now;
    }
    return std::clamp(seconds(now - quiet_since_) / 16, seconds(20e-6), seconds(2e-3));
  }

 private:
  enum class role : unsigned char { swap, tell, hear };

  struct step {
    int partner;
    role does;
    parcel sent;
  };

  void add_step(int partner, role does) {
    steps_.push_back({partner, does, {}});
    if (does == role::swap) {
      partners_.push_back(partner);
    }
  }

  /// Each message ends with the rank that its sender waited for last.
  void begin_step(std::size_t index) {
    current_ = index;
    receiving_ = false;
    misses_ = 0;
    quiet_since_ = {};
    if (index < steps_.size() && steps_[index].does != role::hear) {
      std::vector<std::byte>& bytes = steps_[index].sent.bytes();
      bytes.resize(known_.size() + sizeof(last_arrival_));
      copy_bytes(bytes.data(), known_.data(), known_.size());
      store_unaligned(bytes.data() + known_.size(), last_arrival_);
      post_.send(steps_[index].sent, steps_[index].partner);
    }
  }

  bool finish_step(const step& current) {
    if (current.does == role::tell) {
      return true;
    }
    receiving_ = receiving_ || post_.try_receive(received_, current.partner);
    if (!receiving_ || !received_.is_done()) {
      misses_ = std::min(misses_ + 1, misses_of_a_wait);
      return false;
    }
    const const_bytes whole = received_.bytes();
    const const_bytes message = whole.first(whole.size() - sizeof(last_arrival_));
    if (misses_ == misses_of_a_wait) {
      last_arrival_ = load_unaligned<int>(whole.data() + message.size());
    }
    if (current.does == role::hear) {
      known_.assign(message.begin(), message.end());
    } else {
      merge_messages(known_, message, merged_);
      std::swap(known_, merged_);
    }
    return true;
  }

  /// A message that is already there may still take MPI a few polls to find.
  static constexpr int misses_of_a_wait = 8;

  post& post_;

  std::vector<step> steps_;
  std::vector<int> partners_;

  bool open_ = false;
  std::size_t current_ = 0;
  bool receiving_ = false;
  int misses_ = 0;
  int last_arrival_ = -1;
  clock::time_point quiet_since_{};
  parcel received_;
  std::vector<std::byte> known_;
  std::vector<std::byte> merged_;
  const_bytes result_;
};

}  // namespace hvcore::detail::mpi
