// The control message that each rank sends in a round, and how two of them merge into one.
//
// A message consists of a header, a window of the cache's bit vector, announcements, the ranks that
// join, and eager payloads. Merging is associative and commutative, so a backend may merge along
// any tree.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hvcore/detail/support/bytes.hpp>

namespace hvcore::detail {

/// Any rank may set these in its message. All ranks then act on them at the end of the round.
namespace round_flag {
inline constexpr std::uint32_t stalled = 1;         ///< The ranks compare their pending calls.
inline constexpr std::uint32_t timed_out = 2;       ///< They compare them, and then all fail.
inline constexpr std::uint32_t rejection_note = 4;  ///< They share their rejection notes.
}  // namespace round_flag

struct message_header {
  /// A joined rank sends this as `first_word`. It means that every bit is set.
  static constexpr std::uint16_t all_bits = 0xffff;

  std::uint32_t flags = 0;
  std::uint16_t first_word = 0;
  std::uint16_t word_count = 0;
  std::uint32_t announcement_count = 0;
  std::uint32_t join_count = 0;
  std::int32_t news_rank = -1;  ///< One of the ranks that had a new call or join, or -1.
};

/// Says that a number of ranks have newly made a call. It is packed, so that a whole message for
/// one unnamed call with 8 bytes of payload fits in a cache line.
struct [[gnu::packed]] announcement {
  static constexpr std::uint64_t conflicting = 0;

  std::uint64_t key;
  std::uint64_t digest;  ///< It is `conflicting` if those ranks' digests differ.
  std::uint32_t ranks;
};

struct eager_header {
  std::int32_t rank;
  std::uint16_t data_size;
  std::uint16_t counts_size;
};

/// What a rank has sent along with its only pending call. Either part may be empty.
struct eager_payload {
  const_bytes counts{};  ///< Numbers of rows.
  const_bytes data{};
};

/// An eager payload that is yet to be sent. Its data is in two pieces, because a rank leaves out
/// the part of its input that it alone needs.
struct eager_offer {
  bool is_made = false;  ///< If this is false, nothing is sent, not even an empty payload.
  const_bytes counts{};
  const_bytes before{};
  const_bytes after{};

  [[nodiscard]] std::size_t size() const {
    return is_made ? counts.size() + before.size() + after.size() : 0;
  }
};

class message_view {
 public:
  explicit message_view(const_bytes bytes)
      : header_(load_unaligned<message_header>(bytes.data())),
        words_(bytes.data() + sizeof(message_header)),
        announcements_(words_ + header_.word_count * sizeof(std::uint64_t)),
        joins_(announcements_ + header_.announcement_count * sizeof(announcement)),
        eager_payloads_(joins_ + header_.join_count * sizeof(std::int32_t)),
        end_(bytes.data() + bytes.size()) {}

  [[nodiscard]] const message_header& header() const { return header_; }

  [[nodiscard]] bool has_all_bits() const { return header_.first_word == message_header::all_bits; }

  /// Returns a word of the bit vector. `index` must lie inside the message's window.
  [[nodiscard]] std::uint64_t word(std::size_t index) const {
    if (has_all_bits()) {
      return ~std::uint64_t{0};
    }
    return load_unaligned<std::uint64_t>(words_ +
                                         (index - header_.first_word) * sizeof(std::uint64_t));
  }

  [[nodiscard]] announcement announcement_at(std::size_t index) const {
    return load_unaligned<announcement>(announcements_ + index * sizeof(announcement));
  }

  [[nodiscard]] int join_at(std::size_t index) const {
    return load_unaligned<std::int32_t>(joins_ + index * sizeof(std::int32_t));
  }

  /// Calls `visit(rank, payload)` for each eager payload.
  template <class Visit>
  void for_each_eager_payload(Visit visit) const {
    for (const std::byte* at = eager_payloads_; at != end_;) {
      const auto header = load_unaligned<eager_header>(at);
      const const_bytes counts(at + sizeof(header), header.counts_size);
      const const_bytes data(counts.data() + counts.size(), header.data_size);
      visit(header.rank, eager_payload{counts, data});
      at = data.data() + data.size();
    }
  }

  [[nodiscard]] const_bytes announcement_bytes() const { return {announcements_, joins_}; }
  [[nodiscard]] const_bytes join_bytes() const { return {joins_, eager_payloads_}; }
  [[nodiscard]] const_bytes eager_bytes() const { return {eager_payloads_, end_}; }

 private:
  message_header header_;
  const std::byte* words_;
  const std::byte* announcements_;
  const std::byte* joins_;
  const std::byte* eager_payloads_;
  const std::byte* end_;
};

/// Returns whether the parts of a message fit its size, and name only ranks below `ranks`. A
/// message from the network must pass this before message_view reads it.
inline bool is_well_formed(const_bytes message, int ranks) {
  if (message.size() < sizeof(message_header)) {
    return false;
  }
  const auto header = load_unaligned<message_header>(message.data());
  std::size_t at = sizeof(header) + header.word_count * sizeof(std::uint64_t) +
                   header.announcement_count * sizeof(announcement) +
                   header.join_count * sizeof(std::int32_t);
  while (at + sizeof(eager_header) <= message.size()) {
    const auto payload = load_unaligned<eager_header>(message.data() + at);
    if (payload.rank < 0 || payload.rank >= ranks) {
      return false;
    }
    at += sizeof(payload) + payload.counts_size + payload.data_size;
  }
  return at == message.size() && header.news_rank < ranks;
}

/// The words of the bit vector that lie in the window of every message seen.
struct word_window {
  std::size_t first = 0;
  std::size_t end = 0;
  bool all_bits = true;

  void intersect(const message_view& message) {
    if (message.has_all_bits()) {
      return;
    }
    const std::size_t other_first = message.header().first_word;
    const std::size_t other_end = other_first + message.header().word_count;
    first = std::max(first, other_first);
    end = std::max(first, all_bits ? other_end : std::min(end, other_end));
    all_bits = false;
  }
};

/// Appends the parts of a message, in order, to memory that is large enough.
class message_writer {
 public:
  explicit message_writer(std::byte* start) : start_(start), end_(start + sizeof(message_header)) {}

  template <class T>
  void put(const T& value) {
    store_unaligned(end_, value);
    end_ += sizeof(T);
  }

  void put_bytes(const_bytes bytes) {
    copy_bytes(end_, bytes.data(), bytes.size());
    end_ += bytes.size();
  }

  void put_eager_payload(int rank, const eager_offer& offer) {
    if (offer.is_made) {
      put(eager_header{rank, static_cast<std::uint16_t>(offer.before.size() + offer.after.size()),
                       static_cast<std::uint16_t>(offer.counts.size())});
      put_bytes(offer.counts);
      put_bytes(offer.before);
      put_bytes(offer.after);
    }
  }

  /// Writes the announcements of both messages in order of key, with equal keys added up.
  /// Returns how many there are.
  std::uint32_t put_merged_announcements(const message_view& a, const message_view& b) {
    auto* const first = reinterpret_cast<announcement*>(end_);
    put_bytes(a.announcement_bytes());
    put_bytes(b.announcement_bytes());
    auto* const last = reinterpret_cast<announcement*>(end_);
    std::sort(first, last, [](announcement x, announcement y) { return x.key < y.key; });
    announcement* kept = first;
    for (const announcement* at = first; at != last; ++at) {
      const announcement next = *at;
      if (kept != first && kept[-1].key == next.key) {
        kept[-1].digest = kept[-1].digest == next.digest ? next.digest : announcement::conflicting;
        kept[-1].ranks += next.ranks;
      } else {
        *kept++ = next;
      }
    }
    end_ = reinterpret_cast<std::byte*>(kept);
    return static_cast<std::uint32_t>(kept - first);
  }

  const_bytes finish(const message_header& header) {
    store_unaligned(start_, header);
    return {start_, end_};
  }

 private:
  std::byte* start_;
  std::byte* end_;
};

/// Writes one message that means the same as the two, and returns its size: at most their sum.
inline std::size_t write_merged(const_bytes first, const_bytes second, std::byte* out) {
  const message_view a(first);
  const message_view b(second);
  word_window common;
  common.intersect(a);
  common.intersect(b);

  message_writer writer(out);
  for (std::size_t index = common.first; index < common.end; ++index) {
    writer.put(a.word(index) & b.word(index));
  }
  const std::uint32_t announcements = writer.put_merged_announcements(a, b);
  writer.put_bytes(a.join_bytes());
  writer.put_bytes(b.join_bytes());
  writer.put_bytes(a.eager_bytes());
  writer.put_bytes(b.eager_bytes());

  const message_header header{.flags = a.header().flags | b.header().flags,
                              .first_word = common.all_bits
                                                ? message_header::all_bits
                                                : static_cast<std::uint16_t>(common.first),
                              .word_count = static_cast<std::uint16_t>(common.end - common.first),
                              .announcement_count = announcements,
                              .join_count = a.header().join_count + b.header().join_count,
                              .news_rank = std::max(a.header().news_rank, b.header().news_rank)};
  return writer.finish(header).size();
}

}  // namespace hvcore::detail
