// A shortcut through negotiation for the commonest round, in which every rank makes the same call
// and has no other. The fast path uses it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <hvcore/detail/negotiation/cache.hpp>
#include <hvcore/detail/negotiation/message.hpp>

namespace hvcore::detail {

/// A cached or unnamed call of a rank that has nothing else pending. It composes the message that
/// the negotiator would, so the ranks need not agree on which of the two they use.
struct lone_call {
  std::uint64_t key = 0;
  std::uint64_t digest = 0;
  descriptor_cache::slot slot = descriptor_cache::absent;

  [[nodiscard]] bool is_cached() const { return slot != descriptor_cache::absent; }

  const_bytes compose(int rank, const eager_offer& offer, std::byte* out) const {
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
    writer.put_eager_payload(rank, offer);
    return writer.finish(header);
  }

  /// Whether `messages` say that all ranks have made this call, and nothing else. `payloads` has a
  /// place for each rank and receives the eager payloads, which `offers` counts.
  [[nodiscard]] bool is_matched_by(std::span<const const_bytes> messages,
                                   std::span<eager_payload> payloads, std::size_t& offers) const {
    std::size_t announcers = 0;
    for (const const_bytes bytes : messages) {
      const message_view message(bytes);
      if (!holds_only_this(message)) {
        return false;
      }
      announcers += is_cached() ? 0 : message.announcement_at(0).ranks;
      message.for_each_eager_payload([&](int rank, const eager_payload& payload) {
        payloads[static_cast<std::size_t>(rank)] = payload;
        ++offers;
      });
    }
    return is_cached() || announcers == payloads.size();
  }

 private:
  [[nodiscard]] std::uint16_t word_index() const { return static_cast<std::uint16_t>(slot / 64); }
  [[nodiscard]] std::uint64_t word() const { return std::uint64_t{1} << (slot % 64); }

  [[nodiscard]] bool holds_only_this(const message_view& message) const {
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
