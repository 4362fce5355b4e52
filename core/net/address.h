// IP addresses, and the sockets that listen on them and dial them.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/os/descriptor.h"

namespace plait::core {

struct HostPort {
  std::string host;
  uint16_t port;

  // "HOST:PORT", or "[HOST]:PORT" for an IPv6 literal.
  static HostPort Parse(std::string_view text);
  std::string ToString() const;
  // Whether it is an IP address or a form of "localhost", and so means the same to any host.
  bool literal() const;
};

// "[::1]" becomes "::1".
std::string_view WithoutBrackets(std::string_view host);
uint16_t ParsePort(std::string_view text, std::string_view what);

// Equal in processes that share a loopback network, and almost surely different otherwise.
std::string LoopbackIdentity();
// LoopbackIdentity and the host's name, which tells apart machines that were cloned while running.
std::string HostIdentity();

class Address {
 public:
  // Every address of the host; at least one. `flags` are getaddrinfo's.
  static std::vector<Address> Resolve(const HostPort& name, int flags = 0);
  // Reads what ToString wrote. Never looks a name up.
  static Address Parse(std::string_view text);
  static Address OfSocket(const Descriptor& socket);
  // Of a network interface of this host, given by name or by address.
  static Address OfInterface(std::string_view name);
  // The local address from which this host would reach `name`. Sends nothing.
  static Address RouteTo(const HostPort& name);

  // This host's addresses that other hosts might reach, that of its default route first.
  static std::vector<Address> Outward();
  // Every address of this host, of both families if it has both.
  static Address Any(uint16_t port);

  HostPort host_port() const;  // The host as an IP address, never as a name.
  std::string ToString() const { return host_port().ToString(); }
  bool loopback() const;
  bool wildcard() const;  // Stands for every address of this host.
  bool own() const;       // Is one of this host's addresses.

  // Both are non-blocking, and their connections have keepalive. The caller of Bind then listens.
  // Dial is empty, with errno set, if it failed at once.
  Descriptor Bind() const;
  Descriptor Dial() const;

 private:
  Address(const sockaddr* address, socklen_t length);
  Descriptor Socket(int type) const;
  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage_); }

  sockaddr_storage storage_{};
  socklen_t length_;
};

// Throws for the failure in errno.
[[noreturn]] void FailToListen(const Address& address);

constexpr std::string_view kOutOfPorts =
    "no port is free (widen the sysctl net.ipv4.ip_local_port_range)";

}  // namespace plait::core
