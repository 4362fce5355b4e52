#include "testing/conformance/runner/protocol.h"

#include <nlohmann/json.hpp>

namespace plait::conformance {

// NOLINTBEGIN(misc-use-internal-linkage): the library finds these by their arguments.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Arrival, identity, host_name, hardware, size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Campaign, level, seed, capabilities, on_device, groups,
                                   thresholds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Assignment, test, slots, first_host, backend, options, provider,
                                   devices, campaign, group, only_case, soak_minutes,
                                   timeout_seconds, backend_name, plugin_paths)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DrawnCall, number, text, ranks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FirstFailure, number, lost_peer)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Library, build_id, sha256)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inventory, libraries, variables)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Result, problem, bystander, output, hung, call,
                                   broken_requirement, signal, failure, skipped, new_inventory)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Description, name, version, path, capabilities, native_kinds,
                                   devices, device_count, sha256, abi, wire_version, size_options)
// NOLINTEND(misc-use-internal-linkage)

namespace {

// A binary form, since a path or a rank's output need not be UTF-8.
std::string Pack(const nlohmann::json& json) {
  std::string bytes;
  nlohmann::json::to_cbor(json, bytes);
  return bytes;
}

}  // namespace

std::string Encode(const Arrival& arrival) { return Pack(arrival); }
std::string Encode(const Assignment& assignment) { return Pack(assignment); }
std::string Encode(const Result& result) { return Pack(result); }
std::string Encode(const FirstFailure& failure) { return Pack(failure); }
std::string Encode(const Inventory& inventory) { return Pack(inventory); }
std::string Encode(const Description& description) { return Pack(description); }

template <typename T>
T Decode(const std::string& text) {
  return nlohmann::json::from_cbor(text).get<T>();
}

template Arrival Decode(const std::string& text);
template Assignment Decode(const std::string& text);
template Result Decode(const std::string& text);
template FirstFailure Decode(const std::string& text);
template Inventory Decode(const std::string& text);
template Description Decode(const std::string& text);

}  // namespace plait::conformance
