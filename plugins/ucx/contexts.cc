#include "plugins/ucx/contexts.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "plugins/ucx/devices.h"

namespace plait::ucx {
namespace {

using Settings = std::map<std::string, std::string>;

bool UserSets(const char* name) { return std::getenv(name) != nullptr; }

ucp_context_h MakeContext(Settings settings) {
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
  Check(lib.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context),
        "start (check UCX_TLS and UCX_NET_DEVICES)");
  return context;
}

// The names of the transports that the user's settings leave, among other text.
std::string AllowedTransports() {
  ucp_context_h context = MakeContext({});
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
ucp_context_h MakeNearContext() {
  const std::string allowed = UserSets("UCX_TLS") ? AllowedTransports() : "sysv/";
  for (const std::string transport : {"sysv", "posix"}) {
    if (allowed.find(transport + "/") == std::string::npos) continue;
    return MakeContext({{"TLS", transport},
                        // Endpoints that report a peer's failure use shared memory only with this.
                        {"MM_ERROR_HANDLING", "y"},
                        // For a link's handshake, and so that a small send is eager.
                        {"RESOLVE_REMOTE_EP_ID", "on"},
                        {"RNDV_THRESH", "auto"},
                        // A worker has one sender, so it needs few buffers, which can be larger.
                        {"MM_SEG_SIZE", "32K"},
                        {"MM_FIFO_SIZE", "32"},
                        {"MM_RX_BUFS_GROW", "48"}});
  }
  return nullptr;
}

ucp_context_h MakeFarContext(const std::string& address) {
  const std::vector<std::string> ports = FabricPorts();
  // A receive that has one fragment of an eager message cannot be ended without its worker.
  Settings settings{{"SHM_DEVICES", ""},
                    {"RNDV_THRESH", std::to_string(ports.empty() ? kLargeOnTcp : kLargeOnAFabric)}};
  if (!UserSets("UCX_NET_DEVICES")) {
    std::string& devices = settings["NET_DEVICES"] = InterfaceOf(address);
    for (const std::string& port : ports) devices += "," + port;
  }
  if (!UserSets("UCX_TLS") || AllowedTransports().find("tcp/") != std::string::npos) {
    // Before 1.17, a transport's settings are named here without its prefix.
    const std::string tcp = lib.minor_version < 17 ? "" : "TCP_";
    settings[tcp + "AF_PRIO"] = address.find(':') == std::string::npos ? "inet" : "inet6";
    // Or a post would wait for a host that is cut off.
    settings[tcp + "CONN_NB"] = "y";
    // Or a resumed sender could write into a buffer that has been reused.
    settings[tcp + "PUT_ENABLE"] = "n";
    // Or handling one event could close a connection that has another, which ends UCX 1.13.
    settings[tcp + "MAX_POLL"] = "1";
    // No zero-copy sends: UCX completes one twice if its connection is reset, and then crashes.
    settings[tcp + "MAX_IOV"] = "0";
    settings[tcp + "TX_SEG_SIZE"] = "64K";
    settings[tcp + "RX_SEG_SIZE"] = "256K";
  }
  return MakeContext(settings);
}

struct Contexts {
  std::mutex mutex;
  std::optional<ucp_context_h> near;
  std::map<std::string, ucp_context_h> far;
};

Contexts& Made() {
  static auto* const contexts = new Contexts;
  return *contexts;
}

}  // namespace

ucp_context_h NearContext() {
  Contexts& made = Made();
  const std::lock_guard lock(made.mutex);
  if (!made.near) made.near = MakeNearContext();
  return *made.near;
}

ucp_context_h FarContext(const std::string& address) {
  Contexts& made = Made();
  const std::lock_guard lock(made.mutex);
  ucp_context_h& context = made.far[address];
  if (context == nullptr) context = MakeFarContext(address);
  return context;
}

}  // namespace plait::ucx
