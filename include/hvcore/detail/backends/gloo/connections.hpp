// Sets up Gloo's TCP transport. hvcore does not use Gloo's collectives, because they block in a way
// that the watchdog can neither bound nor explain.
#pragma once

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/detail/backends/network/data_plane.hpp>
#include <hvcore/detail/os/library.hpp>
#include <hvcore/detail/os/spin.hpp>
#include <hvcore/detail/os/thread.hpp>

namespace hvcore::detail::gloo {

using buffer = ::gloo::transport::UnboundBuffer;

/// The timeout of every wait in Gloo. A wait that times out closes all connections, so none may.
inline constexpr std::chrono::milliseconds no_timeout = std::chrono::hours(24 * 365 * 50);

/// Starts a thread with all signals blocked, so that the application's handlers never run on it.
template <class Body>
joining_thread start_thread(Body body) {
  const blocked_signals for_the_new_thread;
  joining_thread thread(body);
  thread.set_name("hvcore-gloo");
  return thread;
}

/// Throws usage_error if the dynamic linker has bound hvcore to the Gloo inside LibTorch. That is
/// another version than the headers describe, so calling it would crash.
inline void check_library() {
  const char* const path = library_of(&::gloo::transport::tcp::CreateDevice);
  const std::string_view file = path != nullptr ? path : "";
  if (file.substr(file.rfind('/') + 1).starts_with("libtorch")) {
    raise<usage_error>(
        {"hvcore would call the Gloo inside ", in_quotes(file), ", which is another version ",
         "than it was compiled for. Link hvcore::gloo, or -lgloo ahead of LibTorch. ",
         "In Python, unset TORCH_USE_RTLD_GLOBAL."});
  }
}

/// One Gloo connection, called a pair, to every other rank. The connections close when this object
/// and all buffers from wrap() have been destroyed.
class connections {
 public:
  /// Every rank must call this.
  explicit connections(const network::connect_context& context) {
    check_library();
    connect(context, context.alltoall(listen(context.oob)));
  }

  /// Returns a Gloo buffer that refers to `bytes`. Gloo wants a mutable pointer, but writes through
  /// it only in a receive.
  [[nodiscard]] std::unique_ptr<buffer> wrap(const_bytes bytes) const {
    // NOLINTNEXTLINE(*-const-cast)
    return context_->createUnboundBuffer(const_cast<std::byte*>(bytes.data()), bytes.size());
  }

  [[nodiscard]] ::gloo::transport::tcp::Device& device() const {
    // NOLINTNEXTLINE(*-static-cast-downcast): tcp::CreateDevice() has made it.
    return static_cast<::gloo::transport::tcp::Device&>(*device_);
  }

 private:
  /// Creates a pair for every other rank, and returns their addresses, indexed by rank.
  std::vector<std::string> listen(const control::oob_connections& oob) try {
    const blocked_signals for_gloos_thread;
    ::gloo::transport::tcp::attr where(oob.address().host().c_str());
    device_ = ::gloo::transport::tcp::CreateDevice(where);
    context_ = device_->createContext(oob.rank(), oob.size());
    context_->setTimeout(std::chrono::milliseconds::zero());
    std::vector<std::string> addresses(static_cast<std::size_t>(oob.size()));
    for (const int rank : oob.other_ranks()) {
      const std::vector<char> address = context_->createPair(rank)->address().bytes();
      addresses[static_cast<std::size_t>(rank)].assign(address.begin(), address.end());
    }
    return addresses;
  } catch (const std::exception& problem) {
    raise<backend_error>({"Gloo cannot listen on ", oob.address().host(), ": ", problem.what()});
  }

  /// Connects the pairs. Gloo's connect() blocks, so it runs on a thread of its own while this
  /// thread waits under the watchdog. Closing a pair makes its connect() return.
  void connect(const network::connect_context& context, const std::vector<std::string>& addresses) {
    control::oob_connections& oob = context.oob;
    const std::vector<int> peers = oob.other_ranks();
    const auto rest = [&](seconds /*waited*/) {
      oob.sleep(context.watch.longest_sleep());
      context.check_health();
    };
    std::atomic<std::size_t> connected = 0;
    std::atomic<bool> must_stop = false;
    std::atomic<bool> has_stopped = false;
    std::string problem;
    const joining_thread connector = start_thread([&] {
      try {
        for (std::size_t i = 0; i < peers.size() && !must_stop; connected = ++i) {
          const std::string& address = addresses[static_cast<std::size_t>(peers[i])];
          context_->getPair(peers[i])->connect({address.begin(), address.end()});
        }
      } catch (const std::exception& thrown) {
        problem = thrown.what();
      }
      has_stopped = true;
      oob.wake();
    });
    const auto awaited = [&] { return peers[std::min<std::size_t>(connected, peers.size() - 1)]; };
    try {
      context.watch.wait_slowly([&] { return has_stopped.load(); }, rest,
                                [&] { return std::vector{awaited()}; });
    } catch (...) {
      // Closing a pair resets its connection, and Gloo aborts a process that accepts a connection
      // which has been reset. So a pair is closed only if it still does not connect after a moment.
      must_stop = true;
      const spin_policy briefly{.budget = std::chrono::milliseconds(50), .yields = true};
      while (!spin_until(briefly, [&] { return has_stopped.load(); })) {
        context_->getPair(awaited())->close();
      }
      throw;
    }
    if (connected != peers.size()) {
      rest(seconds::zero());  // If a rank has died, that explains more than Gloo's error does.
      raise_peer_error(awaited(), {"Gloo cannot connect to rank ", awaited(), ": ", problem});
    }
  }

  std::shared_ptr<::gloo::transport::Device> device_;
  std::shared_ptr<::gloo::transport::Context> context_;
};

}  // namespace hvcore::detail::gloo
