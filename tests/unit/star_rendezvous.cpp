// Tests the handshake that both kinds of rendezvous share, on channels that replay given records.

#include <deque>
#include <optional>
#include <string>
#include <utility>

#include <hvcore/detail/bootstrap/star_rendezvous.hpp>

#include "support/catch.hpp"
#include "support/expect.hpp"

namespace {

namespace bootstrap = hvcore::detail::bootstrap;

/// A bootstrap::rendezvous_channel that receives `incoming`, and appends what it sends to `*sent`.
struct scripted_channel {
  static constexpr std::size_t longest_error_text = 200;

  explicit operator bool() const { return sent != nullptr; }
  void send(std::string_view record) const { *sent += record; }
  static bool has_ended() { return false; }
  static pollfd poll_request() { return {-1, 0, 0}; }

  std::optional<std::string> receive() {
    if (incoming.empty()) {
      return std::nullopt;
    }
    std::string next = std::move(incoming.front());
    incoming.pop_front();
    return next;
  }

  std::string* sent = nullptr;
  std::deque<std::string> incoming{};
};

using scripted_star = bootstrap::star_rendezvous<scripted_channel>;

}  // namespace

TEST_CASE("a list of missing ranks does not hide the step that came before it") {
  constexpr bootstrap::message_tag step{'s'};
  const hvcore::watchdog watch({.start_timeout = hvcore::seconds(1)});
  std::string missing;
  hvcore::detail::write_value(missing, 1);
  std::string sent;
  scripted_star star(1, 2, watch);
  star.channel_to(0) = {
      &sent, {make_record(step, "body"), make_record(bootstrap::message_tag::missing, missing)}};
  star.wait_for(step, [&] { return star.poll(); }, [](hvcore::seconds) {});
  CHECK(star.body_from(0) == "body");
}

TEST_CASE("a hello that does not fit the group is an error on rank 0 and on its sender") {
  const hvcore::watchdog watch(hvcore::config{});
  std::string sent_to_first;
  scripted_star star(0, 3, watch);
  star.admit({.rank = 1, .size = 3}, {&sent_to_first});
  const auto expect_rejected = [&](const bootstrap::rank_identity& hello, const char* reason) {
    std::string sent;
    test::expect_error<hvcore::mismatch_error>([&] { star.admit(hello, {&sent}); }, {reason});
    test::expect_mentions(sent, {reason});
  };
  expect_rejected({.version = 0, .rank = 2, .size = 3}, "rank 2 speaks hvcore protocol 0");
  expect_rejected({.rank = 2, .size = 4}, "rank 2 expects a group of 4 but rank 0 one of 3");
  expect_rejected({.rank = 3, .size = 3}, "rank 3 expects a group of 3");
  expect_rejected({.rank = 1, .size = 3}, "two processes claim to be rank 1");
  CHECK(sent_to_first.empty());
}
