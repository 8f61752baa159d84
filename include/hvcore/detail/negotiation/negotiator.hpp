// The negotiator finds the calls that every rank has made. It is pure logic, with no I/O, threads
// or clock, and no rank is a coordinator.
//
// In a round, each rank composes one control message and absorbs those of all ranks. A cached call
// is one bit, which a rank sets in every round until all ranks set it. Any other call is announced
// once, and each rank counts the announcements. All ranks absorb the same facts, so all reach the
// same matches in the same order.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <hvcore/detail/negotiation/cache.hpp>
#include <hvcore/detail/negotiation/descriptor.hpp>
#include <hvcore/detail/negotiation/digest.hpp>
#include <hvcore/detail/negotiation/lone_call.hpp>
#include <hvcore/detail/negotiation/message.hpp>
#include <hvcore/detail/support/buffer.hpp>
#include <hvcore/detail/support/hash_table.hpp>
#include <hvcore/detail/support/intrusive_queue.hpp>
#include <hvcore/error.hpp>
#include <hvcore/limits.hpp>

namespace hvcore::detail {

/// A call of this rank. It must stay in place from submission until it is matched.
struct proposal {
  std::uint64_t key = 0;
  std::uint64_t digest = 0;

  // Only the negotiator writes these.
  proposal* older = nullptr;
  proposal* newer = nullptr;
  proposal* next_unsent = nullptr;
};

/// A call that every rank has made, apart from the joined ranks.
struct match {
  proposal* local = nullptr;  ///< This rank's call. It can be null only on a joined rank.
  std::uint64_t key = 0;
  bool cached = false;
  /// The digests differ or a rank is joined, so the ranks must compare their calls first.
  bool needs_resolution = false;
};

struct round_outcome {
  std::vector<match> matches{};
  std::uint32_t flags = 0;
  int news_rank = -1;
  bool progressed = false;  ///< Something was matched, or a rank joined.
  int last_joined = -1;     ///< The last rank to join, in the round that completes a join.

  /// Each rank's eager payload, which may be empty. A rank sends one only while it has a single
  /// pending call, so they belong to the round's only match, if there is one.
  std::vector<eager_payload> eager_payloads{};
  int eager_count = 0;
};

class negotiator {
 public:
  static constexpr std::size_t max_announcements = 1024;
  static constexpr std::size_t max_eager_size = std::size_t{62} << 10;
  static_assert(max_eager_size <= UINT16_MAX, "an eager_header must hold the size");

  /// A message with an eager payload has only one call, which takes one word or one announcement.
  static constexpr std::size_t max_message =
      sizeof(message_header) + sizeof(std::int32_t) +
      std::max(
          max_cache_capacity / 8 + max_announcements * sizeof(announcement),
          sizeof(std::uint64_t) + sizeof(announcement) + sizeof(eager_header) + max_eager_size);

  [[gnu::cold]] negotiator(int rank, int size, std::size_t cache_capacity)
      : rank_(rank),
        size_(size),
        cache_(cache_capacity),
        bits_(divide_up(cache_capacity, word_bits)),
        outcome_{.eager_payloads = std::vector<eager_payload>(static_cast<std::size_t>(size))} {}

  /// The key must not be pending already, and the rank must not be joining.
  void submit(proposal& call) {
    call.older = newest_;
    call.newer = nullptr;
    (newest_ != nullptr ? newest_->newer : oldest_) = &call;
    newest_ = &call;
    unsent_.push(call);
    cache_.prefetch(call.key);
    tallies_.prefetch(call.key);
  }

  /// From now on, other ranks' calls match without this rank. Its pending calls can still match.
  void join() { joining_ = join_stage::requested; }

  /// Returns the oldest pending call. The others follow through `proposal::newer`.
  [[nodiscard]] proposal* oldest() const { return oldest_; }
  [[nodiscard]] bool is_joining() const { return joining_ != join_stage::none; }
  [[nodiscard]] bool is_idle() const { return oldest_ == nullptr && !is_joining(); }

  /// Whether a round is due even if no other rank has anything new.
  [[nodiscard]] bool has_news() const {
    return !unsent_.empty() || joining_ == join_stage::requested || joined_ranks_ == size_;
  }

  /// Returns the pending call if there is exactly one, and otherwise null. The next round can match
  /// nothing but that call, so its eager payload needs no label.
  [[nodiscard]] proposal* only_call() const {
    return oldest_ == newest_ && !is_joining() ? oldest_ : nullptr;
  }

  /// Looks `call` up in the cache, and returns whether it may compose its own message. If that
  /// message is matched, call note_matched_alone(). If not, call submit(), compose() and absorb().
  bool can_go_alone(lone_call& call) {
    call.slot = is_named(call.key) ? cache_.find(call.key, call.digest) : descriptor_cache::absent;
    return is_idle() && joined_ranks_ == 0 && (call.is_cached() || !is_named(call.key));
  }

  void note_matched_alone(const lone_call& call) {
    if (call.is_cached()) {
      cache_.mark_used(call.slot);
    }
  }

  /// Returns this rank's control message, which is valid until compose() is called again.
  const_bytes compose(std::uint32_t flags, const eager_offer& offer = {}) {
    message_header header{.flags = flags, .news_rank = has_news() ? rank_ : -1};
    choose_announcements();
    message_writer writer(message_.get());
    write_bits(writer, header);
    for (const proposal* call : announced_) {
      writer.put(announcement{call->key, call->digest, 1});
    }
    header.announcement_count = static_cast<std::uint32_t>(announced_.size());
    if (joining_ == join_stage::requested) {
      writer.put(std::int32_t{rank_});
      header.join_count = 1;
      joining_ = join_stage::sent;
    }
    writer.put_eager_payload(rank_, offer);
    return writer.finish(header);
  }

  /// `messages` must hold every rank's message once, alone or merged, and be the same on all ranks.
  /// The outcome is valid until the next absorb(). Its eager payloads point into the messages.
  const round_outcome& absorb(std::span<const const_bytes> messages) {
    reset_outcome();
    word_window common;
    bool any_announcement = false;
    bool any_join = false;
    for (const const_bytes bytes : messages) {
      const message_view message(bytes);
      common.intersect(message);
      any_announcement |= message.header().announcement_count != 0;
      any_join |= message.header().join_count != 0;
      note_header_and_payloads(message);
    }
    match_bits(messages, common);
    if (any_announcement) {
      match_announcements(messages);
    } else if (joined_ranks_ == size_) {
      complete_join();
    }
    if (any_join) {
      admit_joins(messages);
    }
    outcome_.progressed = any_join || !outcome_.matches.empty();
    return outcome_;
  }

 private:
  static constexpr std::size_t word_bits = 64;

  enum class join_stage : std::uint8_t { none, requested, sent, joined };

  /// Counts the ranks that have announced a call. A joined rank also keeps its own calls in these.
  struct tally {
    proposal* local = nullptr;
    std::uint64_t digest = 0;
    std::uint32_t ranks = 0;
    bool complete = false;
  };

  void choose_announcements() {
    announced_.clear();
    if (joined_ranks_ == size_) {
      // All ranks have joined, so whatever is still pending on any rank runs now.
      for (proposal* call = oldest_; call != nullptr && announced_.size() < max_announcements;
           call = call->newer) {
        announced_.push_back(call);
      }
      return;
    }
    while (!unsent_.empty() && announced_.size() < max_announcements) {
      proposal& call = *unsent_.pop();
      const auto where = cache_.find(call.key, call.digest);
      if (where != descriptor_cache::absent) {
        set_bit(where, call);
      } else {
        tallies_[call.key].local = &call;
        announced_.push_back(&call);
      }
    }
  }

  void write_bits(message_writer& writer, message_header& header) {
    if (joining_ == join_stage::joined) {
      header.first_word = message_header::all_bits;
      return;
    }
    while (first_word_ < end_word_ && bits_[first_word_] == 0) {
      ++first_word_;
    }
    while (first_word_ < end_word_ && bits_[end_word_ - 1] == 0) {
      --end_word_;
    }
    for (std::size_t index = first_word_; index < end_word_; ++index) {
      writer.put(bits_[index]);
    }
    header.first_word = static_cast<std::uint16_t>(first_word_);
    header.word_count = static_cast<std::uint16_t>(end_word_ - first_word_);
  }

  void set_bit(descriptor_cache::slot where, proposal& call) {
    const std::size_t index = where / word_bits;
    const bool none_set = first_word_ == end_word_;
    first_word_ = none_set ? index : std::min(first_word_, index);
    end_word_ = none_set ? index + 1 : std::max(end_word_, index + 1);
    bits_[index] |= std::uint64_t{1} << (where % word_bits);
    by_slot_[where] = &call;
  }

  /// Returns the call for which the bit stood, if it was set.
  proposal* clear_bit(descriptor_cache::slot where) {
    bits_[where / word_bits] &= ~(std::uint64_t{1} << (where % word_bits));
    return std::exchange(by_slot_[where], nullptr);
  }

  /// The slot no longer means what it did, so a call that waited on it has to be announced.
  void withdraw_bit(descriptor_cache::slot where) {
    if (proposal* call = clear_bit(where)) {
      unsent_.push(*call);
    }
  }

  void reset_outcome() {
    outcome_.matches.clear();
    outcome_.flags = 0;
    outcome_.news_rank = -1;
    outcome_.last_joined = -1;
    if (std::exchange(outcome_.eager_count, 0) != 0) {
      for (eager_payload& payload : outcome_.eager_payloads) {
        payload = {};
      }
    }
  }

  void note_header_and_payloads(const message_view& message) {
    outcome_.flags |= message.header().flags;
    outcome_.news_rank = std::max(outcome_.news_rank, message.header().news_rank);
    if (joined_ranks_ == 0) {
      message.for_each_eager_payload([&](int rank, const eager_payload& payload) {
        outcome_.eager_payloads[static_cast<std::size_t>(rank)] = payload;
        ++outcome_.eager_count;
      });
    }
  }

  void match_bits(std::span<const const_bytes> messages, const word_window& common) {
    for (std::size_t index = common.first; index < common.end; ++index) {
      std::uint64_t word = ~std::uint64_t{0};
      for (const const_bytes bytes : messages) {
        word &= message_view(bytes).word(index);
      }
      for (; word != 0; word &= word - 1) {
        const auto bit = static_cast<std::size_t>(std::countr_zero(word));
        const auto where = static_cast<descriptor_cache::slot>(index * word_bits + bit);
        if (where >= by_slot_.size()) {
          raise_contradiction();
        }
        const std::uint64_t key = cache_.key_at(where);
        cache_.mark_used(where);
        proposal* local = joining_ == join_stage::joined ? take_tally(key).local : clear_bit(where);
        add_match(
            {.local = local, .key = key, .cached = true, .needs_resolution = joined_ranks_ != 0});
      }
    }
  }

  void match_announcements(std::span<const const_bytes> messages) {
    completed_.clear();
    for (const const_bytes bytes : messages) {
      const message_view message(bytes);
      for (std::size_t i = 0; i < message.header().announcement_count; ++i) {
        count(message.announcement_at(i));
      }
    }
    for (const std::uint64_t key : completed_) {
      const tally result = take_tally(key);
      const bool conflicting = result.digest == announcement::conflicting;
      add_match({.local = result.local,
                 .key = key,
                 .needs_resolution = conflicting || joined_ranks_ != 0});
      if (is_named(key) && !conflicting && cache_.capacity() != 0) {
        remember(key, result.digest);
      }
    }
  }

  void count(announcement news) {
    tally& entry = tallies_[news.key];
    if (entry.ranks == 0) {
      entry.digest = news.digest;
      // Some rank's call differs from the cached one, so all must announce theirs.
      if (const auto where = cache_.find(news.key); where != descriptor_cache::absent) {
        cache_.erase(where);
        withdraw_bit(where);
      }
    } else if (entry.digest != news.digest) {
      entry.digest = announcement::conflicting;
    }
    entry.ranks += news.ranks;
    if (!entry.complete && static_cast<int>(entry.ranks) >= size_ - joined_ranks_) {
      entry.complete = true;
      completed_.push_back(std::uint64_t{news.key});
    }
  }

  tally take_tally(std::uint64_t key) {
    const tally* entry = tallies_.find(key);
    const tally taken = entry != nullptr ? *entry : tally{};
    tallies_.erase(key);
    return taken;
  }

  void remember(std::uint64_t key, std::uint64_t digest) {
    const descriptor_cache::slot where = cache_.insert(key, digest);
    if (where == by_slot_.size()) {
      by_slot_.push_back(nullptr);
    }
    withdraw_bit(where);
  }

  /// This is inlined and avoids push_back(), so that `found` stays in registers. A copy from the
  /// stack would defeat the processor's store forwarding.
  [[gnu::always_inline]] void add_match(match found) {
    if (const proposal* call = found.local) {
      (call->older != nullptr ? call->older->newer : oldest_) = call->newer;
      (call->newer != nullptr ? call->newer->older : newest_) = call->older;
    } else if (!is_joining()) {
      raise_contradiction();
    }
    outcome_.matches.emplace_back() = found;
  }

  [[noreturn, gnu::cold]] static void raise_contradiction() {
    raise<backend_error>({"the other ranks' control messages match a call that was never made"});
  }

  /// The counts may include ranks that have just joined, so all ranks announce their calls again.
  [[gnu::cold]] void admit_joins(std::span<const const_bytes> messages) {
    last_joined_ = -1;
    for (const const_bytes bytes : messages) {
      const message_view message(bytes);
      for (std::size_t i = 0; i < message.header().join_count; ++i) {
        last_joined_ = std::max(last_joined_, message.join_at(i));
        ++joined_ranks_;
      }
    }
    if (joining_ == join_stage::sent) {
      joining_ = join_stage::joined;
    }
    tallies_.clear();
    unsent_.clear();
    for (descriptor_cache::slot where = 0; where < by_slot_.size(); ++where) {
      clear_bit(where);
    }
    for (proposal* call = oldest_; call != nullptr; call = call->newer) {
      if (joining_ == join_stage::joined) {
        tallies_[call->key].local = call;
      } else {
        unsent_.push(*call);
      }
    }
  }

  void complete_join() {
    outcome_.last_joined = last_joined_;
    joined_ranks_ = 0;
    joining_ = join_stage::none;
  }

  int rank_;
  int size_;

  // These are the same on every rank, except for `tally::local`.
  descriptor_cache cache_;
  hash_table<tally> tallies_;
  int joined_ranks_ = 0;
  int last_joined_ = -1;

  // These describe this rank's own calls.
  proposal* oldest_ = nullptr;
  proposal* newest_ = nullptr;
  intrusive_queue<proposal, &proposal::next_unsent> unsent_;
  std::vector<std::uint64_t> bits_;
  std::size_t first_word_ = 0;  // Set bits lie in [first_word_, end_word_).
  std::size_t end_word_ = 0;
  std::vector<proposal*> by_slot_;
  join_stage joining_ = join_stage::none;

  // These are kept between rounds for their capacity.
  aligned_memory message_{max_message};
  std::vector<proposal*> announced_;
  std::vector<std::uint64_t> completed_;
  round_outcome outcome_;
};

}  // namespace hvcore::detail
