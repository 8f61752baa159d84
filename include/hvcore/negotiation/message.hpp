// The control message that each rank sends in a round, and how two of them merge into one.
//
// A message is a header, a window of the cache's bit vector, announcements, the ranks that join,
// and attachments. Merging is associative and commutative, so a backend may do it along any tree.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <hvcore/support/bytes.hpp>
#include <hvcore/support/sort.hpp>

namespace hvcore::detail {

/// Raised by any rank and seen by all.
namespace round_flag {
inline constexpr std::uint32_t stalled = 1;    ///< Find out who is missing what.
inline constexpr std::uint32_t timed_out = 2;  ///< Likewise, and then give up.
inline constexpr std::uint32_t remark = 4;     ///< A rank has refused a call and will say why.
}  // namespace round_flag

struct message_header {
  /// As `first_word`: every bit is set. A joined rank holds nothing up.
  static constexpr std::uint16_t all_bits = 0xffff;

  std::uint32_t flags = 0;
  std::uint16_t first_word = 0;
  std::uint16_t word_count = 0;
  std::uint32_t announcement_count = 0;
  std::uint32_t join_count = 0;
  std::int32_t news_rank = -1;  ///< A rank that had something new to say.
};

/// "So many ranks have newly made this call." Packed, so that a whole message for one unnamed call
/// with 8 bytes of payload fits in a cache line.
struct [[gnu::packed]] announcement {
  static constexpr std::uint64_t disputed = 0;

  std::uint64_t key;
  std::uint64_t digest;  ///< `disputed` if those ranks' digests differ.
  std::uint32_t ranks;
};

struct attachment_header {
  std::int32_t rank;
  std::uint32_t size;
};

class message_view {
 public:
  explicit message_view(const_bytes bytes)
      : header_(load_unaligned<message_header>(bytes.data())),
        words_(bytes.data() + sizeof(message_header)),
        announcements_(words_ + header_.word_count * sizeof(std::uint64_t)),
        joins_(announcements_ + header_.announcement_count * sizeof(announcement)),
        attachments_(joins_ + header_.join_count * sizeof(std::int32_t)),
        end_(bytes.data() + bytes.size()) {}

  [[nodiscard]] const message_header& header() const { return header_; }

  [[nodiscard]] bool has_all_bits() const { return header_.first_word == message_header::all_bits; }

  /// A word of the bit vector, inside the window.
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

  /// Calls `visit(rank, bytes)` for each attachment.
  template <class Visit>
  void for_each_attachment(Visit visit) const {
    for (const std::byte* at = attachments_; at != end_;) {
      const auto header = load_unaligned<attachment_header>(at);
      at += sizeof(header);
      visit(header.rank, const_bytes(at, header.size));
      at += header.size;
    }
  }

  [[nodiscard]] const_bytes announcement_bytes() const { return {announcements_, joins_}; }
  [[nodiscard]] const_bytes join_bytes() const { return {joins_, attachments_}; }
  [[nodiscard]] const_bytes attachment_bytes() const { return {attachments_, end_}; }

 private:
  message_header header_;
  const std::byte* words_;
  const std::byte* announcements_;
  const std::byte* joins_;
  const std::byte* attachments_;
  const std::byte* end_;
};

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

  void put_attachment(int rank, const_bytes payload) {
    if (!payload.empty()) {
      put(attachment_header{rank, static_cast<std::uint32_t>(payload.size())});
      put_bytes(payload);
    }
  }

  /// Writes the announcements of both messages in order of key, with equal keys added up.
  /// Returns how many there are.
  std::uint32_t put_merged_announcements(const message_view& a, const message_view& b) {
    auto* const first = reinterpret_cast<announcement*>(end_);
    put_bytes(a.announcement_bytes());
    put_bytes(b.announcement_bytes());
    auto* const last = reinterpret_cast<announcement*>(end_);
    sort_by(first, static_cast<std::size_t>(last - first),
            [](announcement each) { return each.key; });
    announcement* kept = first;
    for (const announcement* at = first; at != last; ++at) {
      const announcement next = *at;
      if (kept != first && kept[-1].key == next.key) {
        kept[-1].digest = kept[-1].digest == next.digest ? next.digest : announcement::disputed;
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
  writer.put_bytes(a.attachment_bytes());
  writer.put_bytes(b.attachment_bytes());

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
