#include "plugins/ucx/devices.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/ioctl.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>

#include "plugins/boundary/file.h"

namespace plait::ucx {
namespace {

namespace fs = std::filesystem;

std::string FirstLine(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// A container often sees a device in sysfs and lacks its file in /dev.
bool CanOpen(const fs::path& device) {
  std::error_code absent;
  for (const fs::path& verbs : fs::directory_iterator(device / "device/infiniband_verbs", absent)) {
    const fs::path file = "/dev/infiniband" / verbs.filename();
    if (plugin::File(open(file.c_str(), O_RDWR | O_CLOEXEC))) return true;
  }
  return false;
}

struct Interface {
  std::string name;
  unsigned flags;
};

Interface InterfaceOf(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) plugin::FailWithErrno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (entry->ifa_addr != nullptr &&
        getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0 &&
        address == text.data()) {
      // An alias, such as eth0:1, is no device of its own.
      const std::string name = entry->ifa_name;
      return {name.substr(0, name.find(':')), entry->ifa_flags};
    }
  }
  throw Error(PLAIT_ERROR_INVALID, "no network interface has the address " + address);
}

// Asks the kernel which interface a packet to `address` would leave by.
std::optional<std::string> InterfaceTo(const std::string& address) {
  struct {
    nlmsghdr header;
    rtmsg route;
    rtattr destination;
    in6_addr bytes;
  } question{};
  const bool is_v6 = address.find(':') != std::string::npos;
  question.route.rtm_family = is_v6 ? AF_INET6 : AF_INET;
  if (inet_pton(question.route.rtm_family, address.c_str(), &question.bytes) != 1) return {};
  const size_t length = is_v6 ? sizeof(in6_addr) : sizeof(in_addr);
  question.route.rtm_dst_len = length * 8;
  question.destination = {static_cast<uint16_t>(RTA_LENGTH(length)), RTA_DST};
  question.header = {static_cast<uint32_t>(NLMSG_LENGTH(sizeof(rtmsg)) + RTA_LENGTH(length)),
                     RTM_GETROUTE, NLM_F_REQUEST};
  struct {
    nlmsghdr header;
    rtmsg route;
    std::array<rtattr, 256> attributes;
  } answer{};
  const plugin::File kernel(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  if (send(kernel.get(), &question, question.header.nlmsg_len, 0) < 0) return {};
  ssize_t left = recv(kernel.get(), &answer, sizeof(answer), MSG_DONTWAIT);
  if (answer.header.nlmsg_type != RTM_NEWROUTE) return {};
  left -= NLMSG_LENGTH(sizeof(rtmsg));
  for (rtattr* at = answer.attributes.data(); RTA_OK(at, left); at = RTA_NEXT(at, left)) {
    if (at->rta_type != RTA_OIF) continue;
    unsigned index = 0;
    std::memcpy(&index, RTA_DATA(at), sizeof(index));
    std::array<char, IF_NAMESIZE> name{};
    if (if_indextoname(index, name.data()) != nullptr) return name.data();
  }
  return {};
}

}  // namespace

std::vector<std::string> FabricPorts() {
  std::vector<std::string> ports;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator("/sys/class/infiniband", absent)) {
    for (const fs::path& port : fs::directory_iterator(device / "ports", absent)) {
      if (!FirstLine(port / "state").ends_with(": ACTIVE") || !CanOpen(device)) continue;
      ports.push_back(device.filename().string() + ":" + port.filename().string());
    }
  }
  return ports;
}

std::string ChooseInterface(const std::string& address, const std::set<std::string>& peers) {
  if (address.starts_with("127.") || address == "::1") return "lo";
  const Interface holder = InterfaceOf(address);
  const bool is_dummy = (holder.flags & (IFF_NOARP | IFF_POINTOPOINT)) == IFF_NOARP;
  if ((holder.flags & IFF_LOOPBACK) == 0 && !is_dummy) return holder.name;
  for (const std::string& peer : peers) {
    if (const auto name = InterfaceTo(peer); name && name != "lo") return *name;
  }
  return holder.name;
}

std::string LocalityKey() {
  std::string text = FirstLine("/proc/sys/kernel/random/boot_id");
  if (text.empty()) return text;
  // UCX tells whether a peer is alive from its /proc/PID.
  for (const char* space : {"/proc/self/ns/ipc", "/proc/self/ns/net", "/proc/self/ns/pid"}) {
    std::error_code absent;
    text += fs::read_symlink(space, absent);
  }
  return text + std::to_string(geteuid());
}

uint64_t UnsentBytes() {
  uint64_t total = 0;
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator("/proc/self/fd", absent)) {
    const int descriptor = std::stoi(entry.filename());
    int protocol = 0;
    socklen_t length = sizeof(protocol);
    int bytes = 0;
    if (getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &length) == 0 &&
        protocol == IPPROTO_TCP && ioctl(descriptor, SIOCOUTQ, &bytes) == 0) {
      total += bytes;
    }
  }
  return total;
}

}  // namespace plait::ucx
