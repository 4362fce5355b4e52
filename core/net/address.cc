#include "core/net/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <set>

#include "core/settings/settings.h"

namespace plait::core {
namespace {

// Visits each address of each interface, IPv4 first.
template <typename Visit>
void ForEachInterface(Visit visit) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) FailWithErrno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      // A link-local address means nothing without the interface of whoever dials it.
      const auto* wide = reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr);
      if (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&wide->sin6_addr)) continue;
      visit(*entry, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
    }
  }
}

}  // namespace

std::string LoopbackIdentity() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  std::error_code absent;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net", absent).string();
}

std::string HostIdentity() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return Cat(name.data(), " ", LoopbackIdentity());
}

std::string_view WithoutBrackets(std::string_view host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

uint16_t ParsePort(std::string_view text, std::string_view what) {
  const int64_t port = ParseInteger(text).value_or(-1);
  if (port < 0 || port > UINT16_MAX) {
    Fail(PLAIT_ERROR_INVALID, what, " is ", Quote(text), "; use a number from 0 to 65535");
  }
  return static_cast<uint16_t>(port);
}

HostPort HostPort::Parse(std::string_view text) {
  text = Trim(text);
  const size_t colon = text.rfind(':');
  const std::string_view written = Trim(text.substr(0, colon));
  const std::string_view host = WithoutBrackets(written);
  if (colon == std::string_view::npos || host.empty() ||
      host.find_first_of(host != written ? "[] /" : ":[] /") != std::string_view::npos) {
    Fail(PLAIT_ERROR_INVALID, Quote(text),
         " is not an address; write HOST:PORT, as in 127.0.0.1:29500 or [::1]:29500");
  }
  return {std::string(host), ParsePort(text.substr(colon + 1), Cat("the port of ", Quote(text)))};
}

std::string HostPort::ToString() const {
  return host.find(':') == std::string::npos ? Cat(host, ":", port) : Cat("[", host, "]:", port);
}

bool HostPort::literal() const {
  in_addr parsed{};
  return inet_pton(AF_INET, host.c_str(), &parsed) == 1 || host.find(':') != std::string::npos ||
         Fold(host).find("localhost") != std::string::npos;
}

Address::Address(const sockaddr* address, socklen_t length) : length_(length) {
  std::memcpy(&storage_, address, length);
}

std::vector<Address> Address::Resolve(const HostPort& name, int flags) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV | flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  errno = 0;
  if (const int error = getaddrinfo(name.host.c_str(), Cat(name.port).c_str(), &hints, &found)) {
    if (errno == EMFILE) FailWithErrno("cannot resolve the host ", Quote(name.host));
    Fail(PLAIT_ERROR_INVALID, "cannot resolve the host ", Quote(name.host), ": ",
         gai_strerror(error), "; check its spelling, or give an IP address");
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  std::vector<Address> addresses;
  for (; found != nullptr; found = found->ai_next) {
    addresses.push_back(Address(found->ai_addr, found->ai_addrlen));
  }
  return addresses;
}

Address Address::Parse(std::string_view text) {
  return Resolve(HostPort::Parse(text), AI_NUMERICHOST).front();
}

Address Address::OfSocket(const Descriptor& socket) {
  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (getsockname(socket.get(), address, &length) != 0) FailWithErrno("cannot name a socket");
  return {address, length};
}

Address Address::OfInterface(std::string_view name) {
  const std::string text(WithoutBrackets(name));
  if (in6_addr parsed{}; inet_pton(AF_INET, text.c_str(), &parsed) == 1 ||
                         inet_pton(AF_INET6, text.c_str(), &parsed) == 1) {
    return Resolve({text, 0}, AI_NUMERICHOST).front();
  }
  std::set<std::string> known;
  std::optional<Address> found;
  ForEachInterface([&](const ifaddrs& entry, socklen_t length) {
    known.insert(entry.ifa_name);
    if (!found && Fold(name) == Fold(entry.ifa_name)) found = Address(entry.ifa_addr, length);
  });
  if (found) return *found;
  Fail(PLAIT_ERROR_INVALID, "there is no network interface ", Quote(name),
       "; give an IP address, or choose from ", Join(known));
}

Address Address::RouteTo(const HostPort& name) {
  for (const Address& remote : Resolve({name.host, 1})) {
    const Descriptor probe = remote.Socket(SOCK_DGRAM);
    if (probe && connect(probe.get(), remote.raw(), remote.length_) == 0) {
      return Resolve({OfSocket(probe).host_port().host, 0}, AI_NUMERICHOST).front();
    }
  }
  FailWithErrno("no route to the host ", Quote(name.host));
}

std::vector<Address> Address::Outward() {
  std::vector<Address> addresses;
  ForEachInterface([&](const ifaddrs& entry, socklen_t length) {
    if ((entry.ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) return;
    addresses.push_back(Address(entry.ifa_addr, length));
  });
  // Addresses that are set aside for documentation, so only a default route leads to them.
  for (const char* elsewhere : {"2001:db8::1", "192.0.2.1"}) {
    try {
      const std::string source = RouteTo({elsewhere, 0}).ToString();
      std::ranges::stable_partition(addresses,
                                    [&](const Address& each) { return each.ToString() == source; });
    } catch (const Error&) {
      continue;
    }
  }
  return addresses;
}

Address Address::Any(uint16_t port) {
  const Address both = Resolve({"::", port}, AI_NUMERICHOST).front();
  return both.Socket(SOCK_STREAM) ? both : Resolve({"0.0.0.0", port}, AI_NUMERICHOST).front();
}

HostPort Address::host_port() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(raw(), length_, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), ParsePort(port.data(), "a socket's port")};
}

bool Address::loopback() const {
  const std::string host = host_port().host;
  return host == "::1" || host.starts_with("127.") || host.starts_with("::ffff:127.");
}

bool Address::wildcard() const {
  const std::string host = host_port().host;
  return host == "::" || host == "0.0.0.0";
}

bool Address::own() const {
  const std::string host = host_port().host;
  // All of 127.0.0.0/8 is always there, but IPv6 may be off.
  if ((loopback() && host != "::1") || wildcard()) return true;
  bool found = false;
  ForEachInterface([&](const ifaddrs& entry, socklen_t length) {
    found |= Address(entry.ifa_addr, length).host_port().host == host;
  });
  return found;
}

Descriptor Address::Socket(int type) const {
  Descriptor socket(
      [&] { return ::socket(storage_.ss_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  if (socket && type == SOCK_STREAM) {
    const auto set = [&](int level, int option, int64_t wide) {
      const int value = static_cast<int>(wide);
      setsockopt(socket.get(), level, option, &value, sizeof(value));
    };
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(SOL_SOCKET, SO_REUSEADDR, 1);
    set(SOL_SOCKET, SO_KEEPALIVE, 1);
    set(IPPROTO_TCP, TCP_KEEPIDLE, kTcpKeepalive / 1s);
    set(IPPROTO_TCP, TCP_KEEPINTVL, kTcpKeepalive / 1s);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, kTcpUserTimeout / 1ms);
    if (storage_.ss_family == AF_INET6) set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  }
  return socket;
}

Descriptor Address::Bind() const {
  Descriptor socket = Socket(SOCK_STREAM);
  if (!socket) FailWithErrno("cannot listen on ", ToString());
  if (bind(socket.get(), raw(), length_) != 0) FailToListen(*this);
  return socket;
}

void FailToListen(const Address& address) {
  const int error = errno;
  const std::string problem = Cat("cannot listen on ", address.ToString(), ": ", ErrorText(error));
  if (error == EADDRNOTAVAIL) Fail(PLAIT_ERROR_INVALID, problem, "; use an address of this host");
  if (error != EADDRINUSE) Fail(PLAIT_ERROR_SYSTEM, problem);
  if (address.host_port().port == 0) Fail(PLAIT_ERROR_LIMIT, problem, "; ", kOutOfPorts);
  Fail(PLAIT_ERROR_SYSTEM, problem,
       "; choose another port, and check that only one process is rank 0");
}

Descriptor Address::Dial() const {
  Descriptor socket = Socket(SOCK_STREAM);
  if (socket && connect(socket.get(), raw(), length_) != 0 && errno != EINPROGRESS) return {};
  return socket;
}

}  // namespace plait::core
