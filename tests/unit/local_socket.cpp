// The Unix sockets of the rendezvous on one host.

#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <semaphore>
#include <string>
#include <thread>

#include <hvcore/detail/os/local_socket.hpp>

#include "support/catch.hpp"

TEST_CASE("a packet that is sent just before the close is not taken for the end") {
  using hvcore::detail::local_socket;
  using namespace std::chrono_literals;
  const std::string name = "hvcore-test/" + std::to_string(::getpid());
  const local_socket listener = local_socket::listen(name);
  REQUIRE(listener);

  std::atomic<bool> is_over = false;
  std::counting_semaphore<> connected(0);
  std::thread sender([&] {
    for (connected.acquire(); !is_over; connected.acquire()) {
      listener.accept().send("go");
    }
  });
  // The kernel's race needs an interrupt in the middle of a receive, so this thread causes many.
  std::thread timer([&] {
    ::prctl(PR_SET_TIMERSLACK, 1);
    while (!is_over) {
      std::this_thread::sleep_for(15us);
    }
  });

  int lost = 0;
  const auto end = std::chrono::steady_clock::now() + 1s;
  while (std::chrono::steady_clock::now() < end) {
    const local_socket socket = local_socket::connect(name);
    connected.release();
    local_socket::packet packet;
    while (!socket.receive(packet)) {
    }
    lost += packet.body == "go" ? 0 : 1;
  }
  is_over = true;
  connected.release();
  sender.join();
  timer.join();
  CHECK(lost == 0);
}
