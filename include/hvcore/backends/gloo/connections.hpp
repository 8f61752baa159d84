// Gloo's TCP transport, without its algorithms: those block where nothing can watch them.
#pragma once

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include <hvcore/backends/network/lifelines.hpp>
#include <hvcore/platform/thread.hpp>

namespace hvcore::detail::over_gloo {

using buffer = ::gloo::transport::UnboundBuffer;

/// A wait of Gloo's that runs out closes every connection, so none may.
inline constexpr std::chrono::milliseconds for_ever = std::chrono::hours(24 * 365 * 50);

/// Messages between two ranks are matched in order within a slot.
enum class slot : std::uint8_t { letter_head, letter_rest, data };

/// Nothing that the application set up for its signals runs on the thread.
template <class Body>
joining_thread start_helper(Body body) {
  const blocked_signals for_the_new_thread;
  joining_thread thread(body);
  thread.set_name("hvcore-gloo");
  return thread;
}

/// A connection to each other rank. They close when this and all its buffers have gone.
class connections {
 public:
  /// Collective. `check_health` throws if waiting has become hopeless.
  connections(network::lifelines& lines, const watchdog& watch, function_ref<void()> check_health) {
    if (lines.size() == 1) {
      return;
    }
    const auto rest = [&](seconds /*waited*/) {
      lines.sleep(watch.longest_sleep());
      check_health();
    };
    listen(lines);
    const auto absent = [&] {
      return lines.ranks_where(
          [&](int rank) { return lines.peek(rank, network::topic::gloo_pair) == nullptr; });
    };
    watch.wait_slowly([&] { return absent().empty(); }, rest, absent);
    connect(lines, watch, rest);
  }

  /// Gloo only reads what is sent.
  [[nodiscard]] std::unique_ptr<buffer> wrap(const_bytes bytes) const {
    // NOLINTNEXTLINE(*-const-cast)
    return context_->createUnboundBuffer(const_cast<std::byte*>(bytes.data()), bytes.size());
  }

 private:
  void listen(network::lifelines& lines) try {
    const blocked_signals for_gloos_thread;
    ::gloo::transport::tcp::attr where(lines.address().host().c_str());
    context_ =
        ::gloo::transport::tcp::CreateDevice(where)->createContext(lines.rank(), lines.size());
    context_->setTimeout(std::chrono::milliseconds::zero());
    for (const int rank : lines.others()) {
      const std::vector<char> address = context_->createPair(rank)->address().bytes();
      lines.send(rank, network::topic::gloo_pair, {address.data(), address.size()});
    }
  } catch (const std::exception& problem) {
    raise<backend_error>({"Gloo cannot listen on ", lines.address().host(), ": ", problem.what()});
  }

  /// Gloo's connect blocks, so a thread does it. Closing a pair ends that.
  template <class Rest>
  void connect(network::lifelines& lines, const watchdog& watch, const Rest& rest) {
    const std::vector<int> peers = lines.others();
    std::vector<std::string> addresses(peers.size());
    std::ranges::transform(peers, addresses.begin(), [&](int rank) {
      return lines.take(rank, network::topic::gloo_pair).value_or("");
    });
    std::atomic<std::size_t> connected = 0;
    std::atomic<bool> must_stop = false;
    std::atomic<bool> has_stopped = false;
    std::string problem;
    const joining_thread helper = start_helper([&] {
      try {
        for (std::size_t i = 0; i < peers.size() && !must_stop; connected = ++i) {
          context_->getPair(peers[i])->connect({addresses[i].begin(), addresses[i].end()});
        }
      } catch (const std::exception& thrown) {
        problem = thrown.what();
      }
      has_stopped = true;
      lines.wake();
    });
    const auto awaited = [&] { return peers[std::min<std::size_t>(connected, peers.size() - 1)]; };
    try {
      watch.wait_slowly([&] { return has_stopped.load(); }, rest,
                        [&] { return std::vector{awaited()}; });
    } catch (...) {
      // Closing resets a connection, and Gloo aborts a process that then accepts it. So close only
      // one that is not coming about.
      must_stop = true;
      const spin_policy a_moment{.budget = std::chrono::milliseconds(50), .yields = true};
      while (!spin_until(a_moment, [&] { return has_stopped.load(); })) {
        context_->getPair(awaited())->close();
      }
      throw;
    }
    if (connected != peers.size()) {
      rest(seconds::zero());  // A death is the better explanation.
      raise_peer_error(awaited(), {"Gloo cannot connect to rank ", awaited(), ": ", problem});
    }
  }

  std::shared_ptr<::gloo::transport::Context> context_;
};

}  // namespace hvcore::detail::over_gloo
