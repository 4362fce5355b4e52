#include "core/registry/options.h"

#include <array>
#include <ranges>
#include <utility>

#include "core/os/process.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

constexpr uint32_t kSize = sizeof(plait_option);
constexpr auto kCoreOptions = std::to_array<plait_option>({
    {kSize, PLAIT_OPTION_SWITCH, "check", "on",
     "Compare each collective across ranks before it gives a result. A self-checking backend "
     "always does. Unless this is strict, a rank that only sends may learn one call late, and on a "
     "device stream the check runs beside the call."},
    {kSize, PLAIT_OPTION_SIZE, "small_bytes", "16K",
     "The core's collectives minimize rounds up to this size. Above it they weigh rounds against "
     "bytes moved."},
    {kSize, PLAIT_OPTION_NUMBER, "latency_us", "0",
     "The network's one-way latency, by which the core chooses algorithms. 0 measures it."},
    {kSize, PLAIT_OPTION_SIZE, "bandwidth", "0",
     "The bytes that one rank can send in a second, by which the core chooses algorithms. 0 "
     "measures them."},
    {kSize, PLAIT_OPTION_SIZE, "piece_bytes", "256K",
     "The core's collectives pipeline large buffers in pieces of this size, from 8 to 64M."},
    {kSize, PLAIT_OPTION_SIZE, "stage_bytes", "4M",
     "The most that a collective on device memory stages at a time, from 4K to 1G."},
    {kSize, PLAIT_OPTION_TEXT, "device", "",
     "The device that a backend for device memory is bound to. By default, the local rank's.", 1},
    {kSize, PLAIT_OPTION_SWITCH, "lazy_device", "off",
     "Open a backend for device memory at its first operation, and on that operation's device."},
    {kSize, PLAIT_OPTION_NUMBER, "spin_us", "20000",
     "Microseconds that a waiting thread polls before it sleeps. Where cores are shared, or a "
     "cgroup's quota is short, it polls for 500 at most.",
     1},
    {kSize, PLAIT_OPTION_NUMBER, "start_timeout_ms", "0",
     "Milliseconds that create, join and merge wait for the others. 0 means the group's timeout.",
     1},
    {kSize, PLAIT_OPTION_TEXT, "interface", "",
     "The network interface or IP address to listen on, if the ranks are on several hosts. By "
     "default, the route to the store or to MASTER_ADDR.",
     1},
    {kSize, PLAIT_OPTION_SWITCH, "auth", "on",
     "Admit only processes of this user and host, or those that know the job's secret. Turn it off "
     "only if everyone who can reach the hosts is trusted.",
     1},
});

uint64_t ParseSwitch(std::string_view text, std::string_view choices) {
  const std::string word = Fold(text);
  if (word == "on" || word == "true" || word == "yes" || word == "1") return 1;
  if (word == "off" || word == "false" || word == "no" || word == "0") return 0;
  Fail(PLAIT_ERROR_INVALID, Quote(text), " is not a switch; write ", choices);
}

uint64_t ParseNumber(std::string_view text) {
  const int64_t number = ParseInteger(text).value_or(-1);
  if (number < 0) Fail(PLAIT_ERROR_INVALID, Quote(text), " is not a whole number, 0 or above");
  return number;
}

}  // namespace

std::span<const plait_option> CoreOptions() { return kCoreOptions; }

uint64_t CoreOptionFromEnvironment(std::string_view name, std::string_view given) {
  Options options("the core", kCoreOptions);
  const auto apply = [&](std::string_view text, std::string_view origin) {
    for (const std::string& item : Split(text, ',')) {
      if (Fold(item.substr(0, item.find('='))) == name) options.Apply(item, origin);
    }
  };
  apply(Environment("PLAIT_OPTIONS").value_or(""), "PLAIT_OPTIONS");
  apply(given, "the group's options");
  return options.Number(name);
}

Options::Options(std::string backend, std::span<const plait_option> declared)
    : backend_(std::move(backend)) {
  for (const plait_option& option : declared) {
    const auto [entry, added] = values_.emplace(Fold(option.name), Value{&option});
    if (!added) Fail(PLAIT_ERROR_INVALID, "the option name ", Quote(option.name), " is taken");
    Assign(entry->second, option.default_value);
  }
}

void Options::Assign(Value& value, std::string_view text) {
  try {
    switch (value.declaration->type) {
      case PLAIT_OPTION_NUMBER:
        value.number = ParseNumber(text);
        break;
      case PLAIT_OPTION_SIZE:
        value.number = ParseSize(text);
        break;
      case PLAIT_OPTION_SWITCH: {
        const bool may_be_strict = Fold(value.declaration->name) == "check";
        if (may_be_strict && Fold(text) == "strict") {
          value = {value.declaration, "strict", kStrictCheck};
          return;
        }
        value.number = ParseSwitch(text, may_be_strict ? "on, off or strict" : "on or off");
        value.text = value.number != 0 ? "on" : "off";
        return;
      }
      default:
        value.text = Trim(text);
        return;
    }
  } catch (const Error& error) {
    Fail(error.status(), "option ", value.declaration->name, ": ", error.what());
  }
  value.text = Cat(value.number);
}

void Options::Apply(std::string_view text, std::string_view origin) {
  for (const std::string& item : Split(text, ',')) {
    const size_t equals = item.find('=');
    const auto value = values_.find(Fold(item.substr(0, equals)));
    if (value == values_.end()) {
      Fail(PLAIT_ERROR_INVALID, "unknown option ", Quote(Trim(item.substr(0, equals))), " in ",
           origin, "; ", backend_, " takes ", Join(values_ | std::views::keys));
    }
    if (equals == std::string::npos) {
      Fail(PLAIT_ERROR_INVALID, Quote(item), " in ", origin, " has no value; write ", value->first,
           "=VALUE");
    }
    Assign(value->second, Trim(std::string_view(item).substr(equals + 1)));
  }
}

void Options::Inherit(const Options& other) {
  for (const auto& [name, value] : other.values_) {
    if (const auto own = values_.find(name); own != values_.end()) Assign(own->second, value.text);
  }
}

const char* Options::Text(std::string_view name) const {
  const auto value = values_.find(Fold(name));
  return value != values_.end() ? value->second.text.c_str() : nullptr;
}

uint64_t Options::Number(std::string_view name) const {
  const auto value = values_.find(Fold(name));
  return value != values_.end() ? value->second.number : 0;
}

std::vector<std::string> Options::Shared() const {
  std::vector<std::string> shared;
  for (const auto& [name, value] : values_) {
    if (value.declaration->per_rank == 0) shared.push_back(Cat(name, "=", value.text));
  }
  return shared;
}

}  // namespace plait::core
