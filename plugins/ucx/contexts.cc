#include "plugins/ucx/contexts.h"

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>

#include "plait/mutex.hpp"
#include "plugins/ucx/devices.h"
#include "plugins/ucx/resources.h"
#include "plugins/ucx/wire.h"

namespace plait::ucx {
namespace {

using Settings = std::map<std::string, std::string>;

bool UserSets(const char* name) { return std::getenv(name) != nullptr; }

// Before 1.17, a transport's settings are named here without its prefix.
std::string TcpSetting(const char* name) {
  return std::string(lib.minor_version < 17 ? "" : "TCP_") + name;
}

// The user's own value wins.
void SuggestForTcp(Settings& settings, const char* name, const char* value) {
  if (!UserSets((std::string("UCX_TCP_") + name).c_str())) settings[TcpSetting(name)] = value;
}

Settings WithBridges() {
  Settings settings;
  if (lib.minor_version >= 16) SuggestForTcp(settings, "BRIDGE_ENABLE", "y");
  return settings;
}

ucp_context_h MakeContext(Settings settings) {
  // With too few descriptors, UCX would find fewer devices and say nothing.
  RequireRoom();
  RequireThread();
  const LogCapture capture;
  // Packets are eager, and stay in order.
  settings.emplace("RNDV_THRESH", std::to_string(kZeroCopyBytes));
  settings.emplace("MAX_EAGER_RAILS", "1");
  // Packets need no handshake, and UCX 1.13 ends the process if a connection fails during one.
  settings.emplace("RESOLVE_REMOTE_EP_ID", "off");
  // The core notices dead ranks, and sooner.
  settings.emplace("KEEPALIVE_INTERVAL", "inf");
  ucp_config_t* config = nullptr;
  Check(lib.ucp_config_read(nullptr, nullptr, &config), "read its settings");
  const std::unique_ptr<ucp_config_t, decltype(lib.ucp_config_release)> owner(
      config, lib.ucp_config_release);
  for (const auto& [name, value] : settings) {
    Check(lib.ucp_config_modify(config, name.c_str(), value.c_str()), ("set " + name).c_str());
  }
  const ucp_params_t params{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  Check(lib.ucp_init_version(UCP_API_MAJOR, kOldestMinor, &params, config, &context),
        "start (check UCX_TLS and UCX_NET_DEVICES)");
  return context;
}

// The names of the transports and devices that UCX can open and the user's settings leave, such as
// "tcp/eth0", among other text.
std::string AllowedTransports() {
  ucp_context_h context = MakeContext(WithBridges());
  char* text = nullptr;
  size_t length = 0;
  if (std::FILE* stream = open_memstream(&text, &length)) {
    lib.ucp_context_print_info(context, stream);
    std::fclose(stream);
  }
  lib.ucp_cleanup(context);
  const std::unique_ptr<char, decltype(&std::free)> owner(text, std::free);
  return {text, length};
}

// Never cross-memory attach, by which a resumed rank would read a buffer that has been reused.
// System V memory comes first: it needs no room in /dev/shm, where a kill could leave a file.
ucp_context_h MakeLocalContext() {
  const std::string allowed = UserSets("UCX_TLS") ? AllowedTransports() : "sysv/";
  for (const std::string transport : {"sysv", "posix"}) {
    if (allowed.find(transport + "/") == std::string::npos) continue;
    return MakeContext({{"TLS", transport},
                        // Endpoints that report a peer's failure use shared memory only with this.
                        {"MM_ERROR_HANDLING", "y"},
                        // A worker has one sender, so it needs few buffers, which can be larger.
                        {"MM_SEG_SIZE", "33K"},
                        {"MM_FIFO_SIZE", "32"},
                        // So that a small collective's packets fit in the queue itself.
                        {"MM_FIFO_ELEM_SIZE", "256"},
                        {"MM_RX_BUFS_GROW", "48"}});
  }
  return nullptr;
}

// Zero-copy messages need the handshake. It is safest at once, while the connection is empty.
void AllowZeroCopy(Settings& settings) { settings["RESOLVE_REMOTE_EP_ID"] = "on"; }

ucp_context_h MakeFabricContext() {
  const std::vector<std::string> ports = FabricPorts();
  if (ports.empty()) return nullptr;
  const std::string allowed = AllowedTransports();
  std::string devices;
  for (const std::string& port : ports) {
    if (allowed.find("/" + port) != std::string::npos)
      devices += (devices.empty() ? "" : ",") + port;
  }
  if (devices.empty()) return nullptr;
  Settings settings{{"NET_DEVICES", devices}, {"SHM_DEVICES", ""}};
  AllowZeroCopy(settings);
  return MakeContext(settings);
}

ucp_context_h MakeTcpContext(const std::string& interface, bool ipv6, bool zero_copy) {
  if (UserSets("UCX_TLS") && AllowedTransports().find("tcp/") == std::string::npos) {
    throw Error(PLAIT_ERROR_UNAVAILABLE, "UCX_TLS or UCX_NET_DEVICES leaves out TCP");
  }
  Settings settings = WithBridges();
  settings["TLS"] = "tcp";
  if (!UserSets("UCX_NET_DEVICES")) settings["NET_DEVICES"] = interface;
  if (zero_copy) AllowZeroCopy(settings);
  settings[TcpSetting("AF_PRIO")] = ipv6 ? "inet6" : "inet";
  // Or a post would wait for a host that is cut off.
  settings[TcpSetting("CONN_NB")] = "y";
  // Or a resumed sender could write into a buffer that has been reused.
  settings[TcpSetting("PUT_ENABLE")] = "n";
  // Or handling one event could close a connection that has another, which ends UCX 1.13.
  settings[TcpSetting("MAX_POLL")] = "1";
  // No zero-copy sends: UCX completes one twice if its connection is reset, and then crashes.
  settings[TcpSetting("MAX_IOV")] = "0";
  SuggestForTcp(settings, "TX_SEG_SIZE", "65K");
  SuggestForTcp(settings, "RX_SEG_SIZE", "256K");
  // A socket that binds before it connects takes a port for itself. Others share theirs.
  if (lib.minor_version >= 18) SuggestForTcp(settings, "EP_BIND_SRC_ADDR", "n");
  return MakeContext(settings);
}

ucp_context_h Cached(const std::string& name, const std::function<ucp_context_h()>& make) {
  struct Cache {
    Mutex mutex;
    std::map<std::string, ucp_context_h> made PLAIT_GUARDED_BY(mutex);
  };
  static Cache& cache = *new Cache;
  const MutexLock lock(cache.mutex);
  if (!cache.made.contains(name)) cache.made.emplace(name, make());
  return cache.made.at(name);
}

}  // namespace

ucp_context_h LocalContext() { return Cached("local", MakeLocalContext); }

ucp_context_h FabricContext() { return Cached("fabric", MakeFabricContext); }

ucp_context_h TcpContext(const std::string& interface, bool ipv6, bool zero_copy) {
  return Cached(interface + (ipv6 ? "/6" : "/4") + (zero_copy ? "z" : ""),
                [&] { return MakeTcpContext(interface, ipv6, zero_copy); });
}

}  // namespace plait::ucx
