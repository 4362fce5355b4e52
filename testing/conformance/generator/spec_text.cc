#include "testing/conformance/generator/spec_text.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <span>
#include <sstream>

#include "testing/conformance/reference.h"
#include "tools/support/arguments.h"

namespace plait::conformance {
namespace {

constexpr std::array kMemoryNames{"plain", "shared", "mixed", "shared_input", "shared_output"};
constexpr std::array kRoomNames{"exact", "larger", "smaller"};
constexpr std::array kGuardNames{"none", "before", "after", "alternating"};

constexpr auto kSwitches = std::to_array<std::pair<const char*, bool Spec::*>>({
    {"in_place", &Spec::in_place},
    {"offsets", &Spec::scattered},
    {"read_only", &Spec::read_only},
    {"reuse_input", &Spec::reuse_input},
    {"posted", &Spec::posted},
    {"any_source", &Spec::any_source},
});

template <typename Number>
Number ParseNumber(const std::string& key, const std::string& text) {
  Number number{};
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (stop == end && error == std::errc()) return number;
  throw tools::CannotRun("--case has " + key + "=" + text + "; give a number");
}

int32_t ParseName(plait_vocabulary vocabulary, const std::string& name) {
  int32_t value = 0;
  if (plait_name_parse(vocabulary, name.c_str(), &value) == PLAIT_OK) return value;
  throw tools::CannotRun(std::string("in --case, ") + plait_error_message());
}

void SetField(Spec& spec, const std::string& key, const std::string& value) {
  const auto choice = [&](std::span<const char* const> names, const std::string& name) {
    return tools::ParseChoice("case", name, names);
  };
  const auto* const known =
      std::ranges::find(kSwitches, key, [](auto& each) { return each.first; });
  if (known != kSwitches.end() && value.empty()) {
    spec.*known->second = true;
  } else if (key == "count") {
    if (plait_size_parse(value.c_str(), &spec.count) != PLAIT_OK) {
      throw tools::CannotRun("--case has count=" + value + "; give a number, such as 17 or 64K");
    }
  } else if (key == "tag") {
    spec.tag = ParseNumber<uint32_t>(key, value);
  } else if (key == "room") {
    spec.room = static_cast<Room>(choice(kRoomNames, value));
  } else if (key == "type") {
    spec.type = ParseName(PLAIT_TYPES, value);
  } else if (key == "reduction") {
    spec.reduction = ParseName(PLAIT_REDUCTIONS, value);
  } else if (key == "root") {
    spec.root = ParseNumber<uint16_t>(key, value);
  } else if (key == "memory") {
    spec.memory = static_cast<Memory>(choice(kMemoryNames, value));
  } else if (key == "guard") {
    spec.guard = static_cast<Guard>(choice(kGuardNames, value));
  } else if (key == "skew") {
    spec.skew = ParseNumber<uint16_t>(key, value);
  } else if (key == "scale") {
    spec.scale = ParseNumber<double>(key, value);
  } else if (key == "salt") {
    spec.salt = ParseNumber<uint64_t>(key, value);
  } else if (key == "values") {
    spec.values = 0;
    std::istringstream names(value + ":");
    for (std::string name; std::getline(names, name, ':');) {
      spec.values |= 1 << choice(kValueNames, name);
    }
  } else {
    throw tools::CannotRun("--case has \"" + key + (value.empty() ? "" : "=") + value +
                           "\"; after the operation give count=, type=, reduction=, root=, scale=, "
                           "memory=, guard=, skew=, values=, salt=, tag=, room=, in_place, "
                           "offsets, read_only, reuse_input, posted or any_source");
  }
}

// Null if the call is legal.
const char* WhyIllegal(const Spec& spec) {
  if (spec.kind == PLAIT_BARRIER || spec.kind == PLAIT_RECV) {
    return "a barrier has no data to check, and the case send has its receive";
  }
  if (Reduces(spec.kind) && std::ranges::count(ReductionsFor(spec.type), spec.reduction) == 0) {
    return "that reduction does not apply to that type";
  }
  if (spec.scale && !(Reduces(spec.kind) && IsFloat(spec.type) && std::isfinite(*spec.scale))) {
    return "a scale is a finite number, for a floating-point reduction";
  }
  if (spec.in_place && !HasInPlaceForm(spec.kind)) return "that operation has no in-place form";
  if (spec.kind != PLAIT_SEND && (spec.tag != 0 || spec.any_source || spec.room != Room::kExact)) {
    return "only a send has a tag, a room or any_source";
  }
  if (spec.count >> 40 != 0) return "the count must be below 2^40";
  return spec.skew < 64 ? nullptr : "the skew must be below 64";
}

}  // namespace

std::string FormatSpec(const Spec& spec) {
  const Spec usual;
  std::ostringstream text;
  text << plait_name_format(PLAIT_KINDS, spec.kind) << ",count=" << spec.count;
  if (spec.type != usual.type) text << ",type=" << plait_name_format(PLAIT_TYPES, spec.type);
  if (spec.reduction != usual.reduction) {
    text << ",reduction=" << plait_name_format(PLAIT_REDUCTIONS, spec.reduction);
  }
  if (spec.root != 0) text << ",root=" << spec.root;
  if (spec.tag != 0) text << ",tag=" << spec.tag;
  if (spec.room != usual.room) text << ",room=" << kRoomNames.at(static_cast<int>(spec.room));
  if (spec.scale) text << ",scale=" << *spec.scale;
  if (spec.memory != usual.memory) {
    text << ",memory=" << kMemoryNames.at(static_cast<int>(spec.memory));
  }
  if (spec.guard != usual.guard) text << ",guard=" << kGuardNames.at(static_cast<int>(spec.guard));
  if (spec.skew != 0) text << ",skew=" << spec.skew;
  if (spec.values != usual.values) text << ",values=" << ValueNames(spec.values, ":");
  for (const auto& [name, field] : kSwitches) {
    if (spec.*field) text << "," << name;
  }
  if (spec.salt != 0) text << ",salt=" << spec.salt;
  return text.str();
}

Spec ParseSpec(std::string_view text) {
  const std::vector<std::string> parts = tools::ParseList("case", text);
  Spec spec{.kind = ParseName(PLAIT_KINDS, parts[0])};
  for (const std::string& part : std::span(parts).subspan(1)) {
    const size_t equals = part.find('=');
    SetField(spec, tools::Fold(part.substr(0, equals)),
             equals == std::string::npos ? "" : tools::Fold(part.substr(equals + 1)));
  }
  if (const char* const reason = WhyIllegal(spec)) {
    throw tools::CannotRun(std::string("--case is no legal call: ") + reason);
  }
  return spec;
}

}  // namespace plait::conformance
