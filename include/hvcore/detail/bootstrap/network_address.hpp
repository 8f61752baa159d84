// Turns the addresses and interface names that users write into those that sockets take.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include <hvcore/detail/os/ip_address.hpp>
#include <hvcore/detail/support/environment.hpp>

namespace hvcore::detail::bootstrap {

struct host_and_port {
  std::string host;
  int port = 0;
};

/// Removes the brackets that may surround an IPv6 address.
inline std::string_view without_brackets(std::string_view host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

/// Splits "host:port" or "[IPv6 address]:port", either of which may start with "tcp://". Throws
/// usage_error for anything else.
inline host_and_port parse_address(std::string_view given) {
  std::string_view rest = trim(given);
  rest.remove_prefix(rest.starts_with("tcp://") ? 6 : 0);
  const std::size_t colon = std::min(rest.rfind(':'), rest.size());
  std::string_view host = trim(rest.substr(0, colon));
  const std::string_view digits = trim(rest.substr(std::min(colon + 1, rest.size())));
  const bool has_brackets = without_brackets(host) != host;
  host = without_brackets(host);
  int port = 0;
  const char* const end = std::from_chars(digits.data(), digits.data() + digits.size(), port).ptr;
  if (host.empty() || (!has_brackets && host.find(':') != std::string_view::npos) ||
      end != digits.data() + digits.size() || port < 1 || port > 65535) {
    raise<usage_error>({"the address (HVCORE_ADDRESS) is ", in_quotes(given),
                        "; expected a host and a port from 1 to 65535, such as node1:29600 or "
                        "[fd00::1]:29600"});
  }
  return {std::string(host), port};
}

/// Returns the address of the network interface whose name or address is `wanted`, and throws
/// usage_error if there is none. If `wanted` is empty, prefers the first one that is not loopback.
inline ip_address address_of_interface(std::string_view wanted) {
  const std::vector<network_interface> all = list_interfaces();
  // GLOO_SOCKET_IFNAME may hold a list, since PyTorch accepts one. Only its first entry is used.
  const std::string_view first = trim(wanted.substr(0, wanted.find(',')));
  std::string choices;
  for (const network_interface& each : all) {
    if (first.empty() ? !each.address.is_loopback()
                      : each.name == first || each.address.host() == first) {
      return each.address;
    }
    append(choices, {choices.empty() ? "" : ", ", each.name, " (", each.address.host(), ")"});
  }
  if (!first.empty() || all.empty()) {
    raise<usage_error>({"the interface (HVCORE_INTERFACE) is ", in_quotes(wanted),
                        ", but those that are up are: ", choices.empty() ? "none" : choices});
  }
  return all.front().address;
}

}  // namespace hvcore::detail::bootstrap
