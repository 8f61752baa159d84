#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <hvcore/backends/gloo/letterbox.hpp>
#include <hvcore/backends/mesh/wire.hpp>

namespace hvcore::detail::over_gloo {

/// A mesh::wire. Control letters go by Gloo, and the rest by the lifelines.
class wire {
  using letter = mesh::letter;
  using letter_kind = mesh::letter_kind;

 public:
  explicit wire(network::lifelines& lines) : lines_(lines) {}

  /// Until then it carries only notices and goodbyes.
  void open(const watchdog& watch, function_ref<void()> check_health) {
    links_.emplace(lines_, watch, check_health);
    carrier_.emplace(*links_, lines_);
  }

  /// Afterwards Gloo touches nothing, and has no thread.
  void close() {
    boxes_.clear();
    carrier_.reset();
    links_.reset();
  }

  [[nodiscard]] int rank() const { return lines_.rank(); }
  [[nodiscard]] int size() const { return lines_.size(); }
  [[nodiscard]] courier& carrier() { return *carrier_; }  // NOLINT(*-optional-access)

  void send(int rank, letter_kind kind, const_bytes body) {
    if (kind != letter_kind::control) {
      const bool is_notice = kind == letter_kind::notice;
      return lines_.send(rank, is_notice ? network::topic::notice : network::topic::goodbye,
                         text_in(body));
    }
    const discarded_sigpipe while_gloo_writes;
    box_for(rank);
    letterbox::send(carrier(), rank, body);
    last_sent_ = carrier().dispatch();
  }

  bool has_dispatched() { return carrier().has_finished(last_sent_); }

  std::optional<letter> receive(int rank) {
    letterbox& box = box_for(rank);
    if (box.take(control_)) {
      return letter{letter_kind::control, rank, control_};
    }
    return std::nullopt;
  }

  std::optional<letter> receive_notice() {
    lines_.collect();
    std::optional<std::pair<int, std::string>> next = lines_.take_notice();
    if (!next) {
      return std::nullopt;
    }
    notice_ = std::move(next->second);
    return letter{letter_kind::notice, next->first, bytes_in(notice_)};
  }

  bool has_mail() {
    return std::ranges::any_of(
        boxes_, [](auto& each) { return each.second.has_letter() || each.second.broken(); });
  }

  /// A connection that has ended while `partner`'s letter, or anything else, is awaited on it.
  std::optional<breakage> broken(int partner) {
    const std::optional<breakage> found = carrier().broken();
    return found || partner < 0 ? found : box_for(partner).broken();
  }

 private:
  letterbox& box_for(int rank) {
    // NOLINTNEXTLINE(*-optional-access)
    return boxes_.try_emplace(rank, rank, *links_, lines_).first->second;
  }

  network::lifelines& lines_;
  std::optional<connections> links_;
  std::optional<courier> carrier_;
  std::map<int, letterbox> boxes_;
  std::uint64_t last_sent_ = 0;
  std::vector<std::byte> control_;
  std::string notice_;
};

}  // namespace hvcore::detail::over_gloo
