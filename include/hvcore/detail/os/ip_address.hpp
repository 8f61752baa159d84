// IP addresses, name resolution and the list of this host's network interfaces.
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

#include <hvcore/detail/os/file.hpp>

namespace hvcore::detail {

/// An IPv4 or IPv6 address with a port. It is trivially copyable, so ranks can send it as bytes.
class ip_address {
 public:
  ip_address() = default;

  /// An IPv4-mapped IPv6 address is converted to the plain IPv4 address.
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

  /// Returns the addresses of `host`, or none if it cannot be resolved. `flags` go to getaddrinfo.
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

  /// Returns the address that stands for all interfaces of this host. It is that of IPv6, which
  /// covers IPv4 too, unless the kernel lacks IPv6.
  static ip_address wildcard() {
    const file_descriptor probe(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
    ip_address any;
    any.storage_.sin6_family = probe ? AF_INET6 : AF_INET;
    return any;
  }

  [[nodiscard]] int family() const { return storage_.sin6_family; }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const {
    return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  }

  /// This works for IPv4 too, because the port has the same offset in both kinds of sockaddr.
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

  [[nodiscard]] std::string describe() const { return concat({host(), " port ", port()}); }
  [[nodiscard]] bool is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

 private:
  sockaddr_in6 storage_{};
};

struct network_interface {
  std::string name;
  ip_address address;
};

/// Returns the addresses of the interfaces that are running, with those of IPv4 first. IPv6
/// link-local addresses are left out, because another host cannot use them as they are.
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

/// Returns the name of the interface that has `address`, or nothing if none has it.
inline std::string interface_with(const ip_address& address) {
  for (const network_interface& each : list_interfaces()) {
    if (each.address.host() == address.host()) {
      return each.name.substr(0, each.name.find(':'));  // An alias such as eth0:1 is no device.
    }
  }
  return {};
}

}  // namespace hvcore::detail
