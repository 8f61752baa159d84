// The commonest round, in short: every rank makes the same call and has no other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <hvcore/negotiation/cache.hpp>
#include <hvcore/negotiation/message.hpp>

namespace hvcore::detail {

/// A cached or unnamed call of a rank that has nothing else pending. Its message means what the
/// negotiator's would, so ranks need not agree on which of the two they use.
struct lone_call {
  std::uint64_t key = 0;
  std::uint64_t digest = 0;
  descriptor_cache::slot slot = descriptor_cache::absent;

  [[nodiscard]] bool is_cached() const { return slot != descriptor_cache::absent; }

  const_bytes compose(int rank, const_bytes attachment, std::byte* out) const {
    message_writer writer(out);
    message_header header{.news_rank = rank};
    if (is_cached()) {
      header.first_word = word_index();
      header.word_count = 1;
      writer.put(word());
    } else {
      header.announcement_count = 1;
      writer.put(announcement{key, digest, 1});
    }
    writer.put_attachment(rank, attachment);
    return writer.finish(header);
  }

  /// Whether `messages` say that all ranks have made this call, and nothing else. It puts each
  /// rank's payload in `payloads`, and requires one of all ranks or, unless `attaches`, of none.
  [[nodiscard]] bool is_echoed(std::span<const const_bytes> messages, bool attaches,
                               std::span<const std::byte*> payloads) const {
    std::size_t announcers = 0;
    std::size_t attachments = 0;
    for (const const_bytes bytes : messages) {
      const message_view message(bytes);
      if (!is_all_of(message)) {
        return false;
      }
      announcers += is_cached() ? 0 : message.announcement_at(0).ranks;
      message.for_each_attachment([&](int rank, const_bytes payload) {
        payloads[static_cast<std::size_t>(rank)] = payload.data();
        ++attachments;
      });
    }
    return (is_cached() || announcers == payloads.size()) &&
           attachments == (attaches ? payloads.size() : 0);
  }

 private:
  [[nodiscard]] std::uint16_t word_index() const { return static_cast<std::uint16_t>(slot / 64); }
  [[nodiscard]] std::uint64_t word() const { return std::uint64_t{1} << (slot % 64); }

  [[nodiscard]] bool is_all_of(const message_view& message) const {
    const message_header& header = message.header();
    if (header.flags != 0 || header.join_count != 0) {
      return false;
    }
    if (is_cached()) {
      return header.announcement_count == 0 && header.word_count == 1 &&
             header.first_word == word_index() && message.word(word_index()) == word();
    }
    return header.announcement_count == 1 && message.announcement_at(0).key == key &&
           message.announcement_at(0).digest == digest;
  }
};

}  // namespace hvcore::detail
