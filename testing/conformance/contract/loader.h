// Loading and opening a plugin in the core's place. The core forgives or hides many breaches of
// plugin.h, so the tests in this folder call the plugin's table themselves.
//
// The core still supplies the kernels, the heap and a group's setup. To get those, the suite
// registers a stand-in backend that has the plugin's name and options, and opens the plugin within
// the stand-in's `open`.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "plait/plugin.h"
#include "testing/conformance/suite.h"

namespace plait::conformance {

#define CONTRACT_TEST(requirement, name, ranks, capabilities)                           \
  CONFORMANCE_TEST(requirement, name, .needs = (capabilities), .fewest_ranks = (ranks), \
                   .most_ranks = (ranks), .drives_plugin = true)

struct LoadedPlugin {
  bool Has(uint64_t capability) const { return (table.capabilities & capability) != 0; }
  bool Needs(uint32_t need) const { return (table.needs & need) != 0; }

  const plait_plugin* original;
  plait_plugin table;  // As it was on loading, with zeros for the fields that it lacks.
};

// On first use. For an on_device plugin it also sets `accelerator`.
const LoadedPlugin& LoadPlugin(Rank& rank);

// Makes one call of the plugin, so that a crash, a hang or an exception is traced to it.
template <typename Call>
auto CallPlugin(const char* function, Call call) {
  const auto forget = [](const char* /*function*/) { Rank::NotePluginCall(""); };
  const std::unique_ptr<const char, decltype(forget)> noted(function, forget);
  Rank::NotePluginCall(function);
  try {
    return call();
  } catch (...) {
    throw std::runtime_error(std::string("an exception left the plugin's ") + function);
  }
}

// One call of the plugin's `open`, on every rank.
struct Opening : plait_setup {
  static constexpr int kNever = -1;

  // This rank gives up after so many of the plugin's allgathers: the last one seems to fail.
  Opening(Rank& rank, int give_up_after);
  Opening(const Opening&) = delete;
  Opening& operator=(const Opening&) = delete;

  const plait_setup* core = nullptr;  // Only during the call.
  int allgathers_left;
  bool gave_up = false;
  // The last failures that the plugin was given.
  plait_status allgather_status = PLAIT_OK;
  plait_status check_status = PLAIT_OK;

  std::optional<plait_status> status;  // What `open` returned.
  plait_transport* transport = nullptr;
  std::optional<Group> stand_in;
  std::optional<Error> error;  // Why there is no stand-in.
};

}  // namespace plait::conformance
