#include "core/group/group_config.h"

#include <algorithm>
#include <utility>

#include "core/abi/guard.h"
#include "core/group/opening.h"
#include "core/os/process.h"
#include "core/registry/registry.h"

namespace plait::core {
namespace {

constexpr uint64_t kDefaultTimeoutMs = uint64_t{10} * 60 * 1000;
constexpr size_t kMaxNameBytes = 1024;

std::string Or(const char* value, std::string fallback) {
  const std::string_view text = Trim(OrEmpty(value));
  return text.empty() ? std::move(fallback) : std::string(text);
}

void CheckFields(const plait_group_config& given) {
  if (given.reserved != 0) Fail(PLAIT_ERROR_INVALID, "reserved is set; leave it zero");
  if (OrEmpty(given.name).size() > kMaxNameBytes) {
    Fail(PLAIT_ERROR_LIMIT, "a group's name has at most ", kMaxNameBytes, " bytes");
  }
}

GroupConfig Validated(GroupConfig config, const plait_group_config& given) {
  CheckFields(given);
  if (given.timeout_ms != 0) config.timeout_ms = given.timeout_ms;
  config.options.Apply(OrEmpty(given.options), "the group's options");
  const uint64_t piece = config.options.Number("piece_bytes");
  if (piece < 8 || piece > (uint64_t{64} << 20)) {
    Fail(PLAIT_ERROR_INVALID, "option piece_bytes is ", piece, "; use from 8 to 64M");
  }
  const uint64_t stage = config.options.Number("stage_bytes");
  if (stage < 4096 || stage > (uint64_t{1} << 30)) {
    Fail(PLAIT_ERROR_INVALID, "option stage_bytes is ", stage, "; use from 4K to 1G");
  }
  if (const std::string_view device = config.options.Text("device"); !device.empty()) {
    const int64_t number = ParseInteger(device).value_or(-1);
    if (number < 0 || number > INT_MAX) {
      Fail(PLAIT_ERROR_INVALID, "option device is ", Quote(device), "; use a number, 0 or above");
    }
    config.device.given = number;
  }
  config.backend->Probe();
  return config;
}

Options OptionsFromEnvironment(const Backend& backend) {
  Options options = backend.DefaultOptions();
  options.Apply(Environment("PLAIT_OPTIONS").value_or(""), "PLAIT_OPTIONS");
  return options;
}

// A plugin that is known by its path alone cannot be found by the name that the members give.
const Backend& BackendOfNewcomer(const plait_group_config& given, const std::string& name,
                                 const GroupConfig* parent) {
  if (const std::string wanted = Or(given.backend, ""); !wanted.empty()) return LoadBackend(wanted);
  if (parent != nullptr && parent->backend->name() == name) return *parent->backend;
  if (const std::optional<std::string> preferred = Environment("PLAIT_BACKEND")) {
    if (const Backend& backend = LoadBackend(*preferred); backend.name() == name) return backend;
  }
  return LoadBackend(name);
}

LinkModel PinnedLink(const Options& options, const HostBackend& host) {
  // The control mesh is not for long messages, so it is not timed.
  if (host.hosts && host.backend == &ShmOverMesh()) return LinkModel::Of(100'000, 100);
  const uint64_t bandwidth = std::min<uint64_t>(options.Number("bandwidth"), INT64_MAX);
  return LinkModel::Of(std::min<uint64_t>(options.Number("latency_us"), INT_MAX) * 1000,
                       PieceCount(bandwidth, 1'000'000));
}

EngineConfig EngineConfigOf(const GroupConfig& config, const HostBackend& host,
                            const Membership& membership) {
  const Options& options = config.options;
  EngineConfig engine{
      .name = config.name,
      .tuning = {.small_bytes = options.Number("small_bytes"),
                 .piece_bytes = options.Number("piece_bytes") / 8 * 8,
                 .check = options.Number("check") != 0,
                 .self_checking = host.backend->Has(PLAIT_CAPABILITY_SELF_CHECKING),
                 .stage_bytes = options.Number("stage_bytes"),
                 .tagged = host.backend->Has(PLAIT_CAPABILITY_TAGGED),
                 .link = PinnedLink(options, host)},
      .timeout_ms = config.timeout_ms,
      .spin = std::chrono::microseconds(std::min<uint64_t>(options.Number("spin_us"), INT_MAX)),
      .hosts = host.hosts,
      .strict_check = options.Number("check") == kStrictCheck,
      .device = config.device,
      .finds_device_backend = config.finds_device_backend,
      .follows_first_device = options.Number("lazy_device") != 0 ||
                              (config.finds_device_backend && !config.device.given)};
  const bool on_device = config.backend->Has(PLAIT_CAPABILITY_ON_DEVICE);
  engine.open_device = [&membership, given = on_device ? std::optional(options) : std::nullopt](
                           const std::string& backend, const DeviceChoice& choice,
                           std::optional<int> peer) {
    return OpenDeviceLate(membership, backend, given, choice, peer);
  };
  return engine;
}

}  // namespace

GroupConfig GroupConfig::ForWorld(const plait_group_config& given) {
  const Backend& backend =
      LoadBackend(Or(given.backend, Environment("PLAIT_BACKEND").value_or("auto")));
  return Validated({.name = Or(given.name, "world"),
                    .backend = &backend,
                    .options = OptionsFromEnvironment(backend),
                    .timeout_ms = kDefaultTimeoutMs,
                    .finds_device_backend = backend.automatic()},
                   given);
}

GroupConfig GroupConfig::ForChild(const plait_group_config& given, std::string default_name) const {
  if (!Or(given.rendezvous, "").empty() || given.store != nullptr || given.rank != 0 ||
      given.size != 0) {
    Fail(PLAIT_ERROR_INVALID,
         "a group made from another takes no rendezvous, store, rank or size; leave them zero");
  }
  GroupConfig child = *this;
  child.name = Or(given.name, std::move(default_name));
  if (const std::string wanted = Or(given.backend, ""); !wanted.empty()) {
    child.backend = &LoadBackend(wanted);
    child.finds_device_backend = child.backend->automatic();
    // A parent on one host holds shm where it was asked for "auto".
    const bool is_same =
        child.backend == backend || (child.finds_device_backend && finds_device_backend);
    if (!is_same) child.options = OptionsFromEnvironment(*child.backend);
  }
  return Validated(std::move(child), given);
}

GroupConfig GroupConfig::ForGrowth() const {
  GroupConfig grown = *this;
  if (finds_device_backend) grown.backend = &CombineWithShm(nullptr);
  return grown;
}

GroupTerms GroupConfig::Terms() const {
  return {name, backend->name(), options.Shared(), ComparedTerms(*backend, options), timeout_ms};
}

void GroupConfig::CheckForNewcomer(const plait_group_config& given) {
  CheckFields(given);
  if (!Or(given.backend, "").empty()) ForWorld(given);
}

uint64_t GroupConfig::StartTimeout(const plait_group_config& given, const GroupConfig* parent) {
  const uint64_t option = CoreOptionFromEnvironment("start_timeout_ms", OrEmpty(given.options));
  if (option != 0) return option;
  if (given.timeout_ms != 0) return given.timeout_ms;
  return parent != nullptr ? parent->timeout_ms : kDefaultTimeoutMs;
}

GroupConfig GroupConfig::ForNewcomer(const plait_group_config& given, const GroupTerms& terms,
                                     const GroupConfig* parent) {
  const Backend& backend = BackendOfNewcomer(given, terms.backend, parent);
  GroupConfig config{.name = terms.name,
                     .backend = &backend,
                     .options = OptionsFromEnvironment(backend),
                     .timeout_ms = terms.timeout_ms,
                     .finds_device_backend = backend.automatic(),
                     .device = parent != nullptr ? parent->device : DeviceChoice{.local_rank = -1}};
  if (parent != nullptr) config.options.Inherit(parent->options);
  const GroupTerms before = config.Terms();
  if (!terms.compared.empty() && before.compared.front() == terms.compared.front()) {
    for (const std::string& option : terms.options) {
      if (std::ranges::count(before.options, option) == 0) {
        config.options.Apply(option, "the group's options");
      }
    }
  }
  config = Validated(std::move(config), given);
  // One rank's short timeout would fail the collectives of all.
  config.timeout_ms = terms.timeout_ms;
  const std::vector<std::string> own = config.Terms().compared;
  const auto [theirs, ours] = std::ranges::mismatch(terms.compared, own);
  if (theirs != terms.compared.end() || ours != own.end()) {
    Fail(PLAIT_ERROR_MISMATCH, "the group has ",
         theirs != terms.compared.end() ? *theirs : "no option", " but this process has ",
         ours != own.end() ? *ours : "no option", "; give it the same");
  }
  return config;
}

std::shared_ptr<Engine> GroupConfig::Build(const std::shared_ptr<Membership>& membership,
                                           Bootstrap& bootstrap) const {
  Transports transports;
  DeviceTransport on_device;
  try {
    const HostBackend host = OpenHostBackend(*this, bootstrap, transports);
    if (backend->Has(PLAIT_CAPABILITY_ON_DEVICE) && options.Number("lazy_device") == 0) {
      on_device = OpenDeviceTransport(*backend, options, device, bootstrap);
    }
    bootstrap.Finish();
    return Engine::Make(backend->automatic() ? *host.backend : *backend, transports, on_device,
                        membership, EngineConfigOf(*this, host, *membership));
  } catch (...) {
    bootstrap.Abort(CurrentError());
    transports.Close();
    on_device.Close();
    throw;
  }
}

}  // namespace plait::core
