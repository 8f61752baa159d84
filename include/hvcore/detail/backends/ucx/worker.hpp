// Sets up UCX for one communicator: its configuration, context and worker.
#pragma once

#include <ucp/api/ucp.h>
#include <unistd.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include <hvcore/detail/os/ip_address.hpp>
#include <hvcore/detail/os/thread.hpp>
#include <hvcore/detail/support/environment.hpp>

namespace hvcore::detail::ucx {

/// Throws backend_error unless `status` is a success. `attempt` completes "UCX cannot ...".
inline void check(ucs_status_t status, std::string_view attempt) {
  if (status != UCS_OK) {
    raise<backend_error>({"UCX cannot ", attempt, ": ", ucs_status_string(status)});
  }
}

inline bool has_rdma() {
  return ::access("/dev/infiniband", F_OK) == 0;
}

/// The lengths of UCX's TCP segments, as its variables spell them. Each segment costs a system
/// call, so hvcore's default is long. UCX refuses to send longer segments than it receives, so a
/// variable that is set also stands for the other.
struct segment_sizes {
  std::string sent = setting("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE");
  std::string received = setting("UCX_TCP_RX_SEG_SIZE", "UCX_TCP_TX_SEG_SIZE");

 private:
  static std::string setting(const char* name, const char* other) {
    const variable given(variable(name).is_set() ? name : other);
    return given.is_set() ? to_lower_case(given.value()) : "256k";
  }
};

/// UCX's configuration: the user's UCX_ variables, and hvcore's defaults for the others.
class configuration {
 public:
  /// `address` is where the other ranks reach this one over TCP. `allows_rendezvous` must be the
  /// same on all ranks.
  configuration(const ip_address& address, bool allows_rendezvous) {
    ucp_config_t* read = nullptr;
    check(ucp_config_read(nullptr, nullptr, &read), "read its UCX_ variables");
    config_.reset(read);
    // A send that UCX has copied may count as complete, and yet move only in a later call, which a
    // trainer may not make for a long time. A zero-copy send completes when it has left.
    set_default("ZCOPY_THRESH", "1");
    const segment_sizes segments;
    set_default("TCP_TX_SEG_SIZE", segments.sent.c_str());
    set_default("TCP_RX_SEG_SIZE", segments.received.c_str());
    // A blocking connect() would be out of the watchdog's reach.
    set_default("TCP_CONN_NB", "y");
    // UCX handles a batch of socket events even if the first has closed the endpoint of the second,
    // which aborts a build with assertions. That happens if a rank is lost while two connect.
    set_default("TCP_MAX_POLL", "1");
    // A rank may exit while its last send is still in the socket's buffer. A keepalive message to
    // that socket would make the kernel reset it, and drop the data.
    set_default("KEEPALIVE_INTERVAL", "inf");
    if (!allows_rendezvous) {
      set("RNDV_THRESH", "inf");
    }
    if (has_rdma()) {
      return;
    }
    // Without RDMA, the data takes the same interface as hvcore's own connections.
    set_default("TLS", "tcp");
    if (const std::string interface = interface_with(address); !interface.empty()) {
      set_default("NET_DEVICES", interface.c_str());
    }
  }

  [[nodiscard]] const ucp_config_t* get() const { return config_.get(); }

 private:
  /// Before version 1.17, UCX wants the name of a transport's setting without that transport.
  static std::string key_for(std::string_view name) {
    unsigned major = 0;
    unsigned minor = 0;
    unsigned release = 0;
    ucp_get_version(&major, &minor, &release);
    const bool drops_prefix = major == 1 && minor < 17 && name.starts_with("TCP_");
    return std::string(drops_prefix ? name.substr(4) : name);
  }

  void set(std::string_view name, const char* value) {
    check(ucp_config_modify(config_.get(), key_for(name).c_str(), value),
          concat({"set UCX_", name}));
  }

  void set_default(std::string_view name, const char* value) {
    if (!variable(concat({"UCX_", name}).c_str()).is_set()) {
      set(name, value);
    }
  }

  std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config_{nullptr, &ucp_config_release};
};

/// A worker is UCX's progress engine. One thread at a time may use it.
class worker {
 public:
  worker(const ip_address& address, bool allows_rendezvous) {
    const blocked_signals for_ucxs_thread;
    ucp_params_t features{};
    features.field_mask = UCP_PARAM_FIELD_FEATURES;
    features.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
    ucp_context_h context = nullptr;
    check(ucp_init(&features, configuration(address, allows_rendezvous).get(), &context),
          "start (see UCX_TLS and UCX_NET_DEVICES)");
    context_.reset(context);

    ucp_worker_params_t threads{};
    threads.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    threads.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h made = nullptr;
    check(ucp_worker_create(context, &threads, &made), "create a worker");
    worker_.reset(made);
    check(ucp_worker_get_efd(made, &descriptor_), "wait for events");
  }

  [[nodiscard]] ucp_worker_h get() const { return worker_.get(); }

  /// Returns the descriptor that becomes readable at the first event after ucp_worker_arm().
  [[nodiscard]] int descriptor() const { return descriptor_; }

  /// Returns the bytes from which another worker can make an endpoint to this one.
  [[nodiscard]] std::string address() const {
    ucp_address_t* bytes = nullptr;
    std::size_t size = 0;
    check(ucp_worker_get_address(get(), &bytes, &size), "find its address");
    const auto release = [&](ucp_address_t* owned) { ucp_worker_release_address(get(), owned); };
    const std::unique_ptr<ucp_address_t, decltype(release)> owner(bytes, release);
    return {reinterpret_cast<const char*>(bytes), size};
  }

 private:
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, &ucp_cleanup};
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, &ucp_worker_destroy};
  int descriptor_ = -1;
};

}  // namespace hvcore::detail::ucx
