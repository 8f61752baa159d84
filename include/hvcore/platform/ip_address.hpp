#pragma once

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <hvcore/platform/file.hpp>

namespace hvcore::detail {

/// An IPv4 or IPv6 address with a port. Trivially copyable.
class ip_address {
 public:
  ip_address() = default;

  /// An IPv4 address that is dressed as IPv6 becomes plain.
  explicit ip_address(const sockaddr* from) {
    std::memcpy(&storage_, from,
                from->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(storage_));
    if (family() == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&storage_.sin6_addr)) {
      sockaddr_in plain{
          .sin_family = AF_INET, .sin_port = storage_.sin6_port, .sin_addr{}, .sin_zero{}};
      std::memcpy(&plain.sin_addr, &storage_.sin6_addr.s6_addr[12], sizeof(plain.sin_addr));
      storage_ = {};
      std::memcpy(&storage_, &plain, sizeof(plain));
    }
  }

  /// Empty if there are none, or if `flags` (getaddrinfo's) rule them out.
  static std::vector<ip_address> resolve(const std::string& host, int flags = 0) {
    addrinfo hints{};
    hints.ai_flags = flags;
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* first = nullptr;
    if (::getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) {
      return {};
    }
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(first, &::freeaddrinfo);
    std::vector<ip_address> found;
    for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
      found.emplace_back(each->ai_addr);
    }
    return found;
  }

  /// All of this host's addresses of the same family.
  [[nodiscard]] ip_address wildcard() const {
    ip_address any;
    any.storage_.sin6_family = storage_.sin6_family;
    any.storage_.sin6_port = storage_.sin6_port;
    return any;
  }

  [[nodiscard]] int family() const { return storage_.sin6_family; }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const {
    return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  }

  /// The port lies at the same place in both families.
  [[nodiscard]] int port() const { return ntohs(storage_.sin6_port); }

  [[nodiscard]] ip_address with_port(int port) const {
    ip_address changed = *this;
    changed.storage_.sin6_port = htons(static_cast<std::uint16_t>(port));
    return changed;
  }

  [[nodiscard]] std::string host() const {
    std::array<char, NI_MAXHOST> digits{};
    ::getnameinfo(get(), size(), digits.data(), digits.size(), nullptr, 0, NI_NUMERICHOST);
    return digits.data();
  }

  [[nodiscard]] text describe() const { return concat({host(), " port ", port()}); }
  [[nodiscard]] bool is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

 private:
  sockaddr_in6 storage_{};
};

struct network_interface {
  std::string name;
  ip_address address;
};

/// Those that are up, IPv4 first. Link-local addresses mean nothing to another host.
inline std::vector<network_interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) {
    raise_errno("list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, &::freeifaddrs);
  std::vector<network_interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == family &&
          (each->ifa_flags & IFF_RUNNING) != 0 &&
          !ip_address(each->ifa_addr).host().starts_with("fe80:")) {
        found.push_back({each->ifa_name, ip_address(each->ifa_addr)});
      }
    }
  }
  return found;
}

}  // namespace hvcore::detail
