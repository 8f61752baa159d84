// Checks that UCX, as hvcore configures it, survives a peer that goes while the two connect to each
// other. The fault trials reach that moment too rarely.

#include <chrono>
#include <cstdio>
#include <exception>
#include <optional>
#include <string>
#include <thread>

#include <hvcore/detail/backends/ucx/worker.hpp>

#include "support/expect.hpp"

namespace {

using hvcore::detail::ucx::worker;

/// UCX's own thread needs time to accept a connection.
void progress(const worker& own) {
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  ucp_worker_progress(own.get());
}

/// Sends a byte on a new endpoint, which the worker will free. `has_failed` is set if that fails.
void start_send(const worker& from, const std::string& address, bool& has_failed) {
  ucp_ep_params_t to{};
  to.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                  UCP_EP_PARAM_FIELD_ERR_HANDLER;
  to.address = reinterpret_cast<const ucp_address_t*>(address.data());
  to.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  to.err_handler.arg = &has_failed;
  to.err_handler.cb = [](void* flag, ucp_ep_h /*failed*/, ucs_status_t /*why*/) {
    *static_cast<bool*>(flag) = true;
  };
  ucp_ep_h endpoint = nullptr;
  test::expect(ucp_ep_create(from.get(), &to, &endpoint) == UCS_OK);
  static const char byte = 0;
  const ucp_request_param_t plain{};
  void* const request = ucp_tag_send_nbx(endpoint, &byte, 1, 0, &plain);
  test::expect(UCS_PTR_IS_PTR(request));
  ucp_request_free(request);
}

void lose_peer_while_connecting() {
  const auto loopback = hvcore::detail::ip_address::resolve("127.0.0.1").front();
  bool has_peer_failed = false;
  bool has_noticed = false;
  const worker survivor(loopback, false);
  std::optional<worker> peer(std::in_place, loopback, false);
  const std::string address = peer->address();

  start_send(*peer, survivor.address(), has_peer_failed);
  progress(*peer);
  progress(survivor);
  peer.reset();
  start_send(survivor, address, has_noticed);
  for (int count = 0; count < 5000 && !has_noticed; ++count) {
    progress(survivor);
  }
  test::expect(has_noticed);
}

}  // namespace

int main() try {
  // The workers' ports, which are random, decide which of the two connections UCX keeps.
  for (int count = 0; count < 20; ++count) {
    lose_peer_while_connecting();
  }
  return 0;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "%s\n", problem.what());
  return 1;
}
