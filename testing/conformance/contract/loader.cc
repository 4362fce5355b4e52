#include "testing/conformance/contract/loader.h"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <sstream>

#include "testing/conformance/contract/driver.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"

namespace plait::conformance {
namespace {

plait_plugin_entry_function plugin_entry = nullptr;
LoadedPlugin loaded_plugin{};
Opening* current_opening = nullptr;
const plait_host* core_host = nullptr;

// Null, after a failure, once `open` has returned.
const plait_setup* CoreOf(const plait_setup* setup) {
  const plait_setup* const core = static_cast<const Opening*>(setup)->core;
  EXPECT_TRUE(core != nullptr) << "the plugin used its plait_setup after open had returned";
  return core;
}

Opening& OpeningOf(const plait_setup* setup) {
  return *const_cast<Opening*>(static_cast<const Opening*>(setup));
}

plait_status SetupAllgather(const plait_setup* setup, const void* blob, uint64_t bytes,
                            plait_sink sink, void* context) {
  const plait_setup* const core = CoreOf(setup);
  if (core == nullptr) return PLAIT_ERROR_INVALID;
  Opening& opening = OpeningOf(setup);
  if (opening.gave_up) return opening.allgather_status;
  opening.gave_up = --opening.allgathers_left == 0;
  plait_status status =
      core->allgather(core, blob, bytes, opening.gave_up ? nullptr : sink, context);
  if (opening.gave_up) status = core_host->fail(PLAIT_ERROR_TIMEOUT, "the test gave up here");
  if (status != PLAIT_OK) opening.allgather_status = status;
  return status;
}

plait_status SetupCheck(const plait_setup* setup) {
  const plait_setup* const core = CoreOf(setup);
  if (core == nullptr) return PLAIT_ERROR_INVALID;
  Opening& opening = OpeningOf(setup);
  const plait_status status = opening.gave_up ? opening.allgather_status : core->check(core);
  if (status != PLAIT_OK) opening.check_status = status;
  return status;
}

plait_status OpenWithinStandIn(const plait_setup* core, plait_transport** /*transport*/) {
  Opening& opening = *current_opening;
  if (opening.allgathers_left == 0) {
    opening.gave_up = true;
    return core_host->fail(PLAIT_ERROR_TIMEOUT, "the test gave up here");
  }
  static_cast<plait_setup&>(opening) = *core;
  opening.option_text = [](const plait_setup* setup, const char* name) {
    const plait_setup* const inner = CoreOf(setup);
    return inner != nullptr ? inner->option_text(inner, name) : "";
  };
  opening.option_number = [](const plait_setup* setup, const char* name) -> uint64_t {
    const plait_setup* const inner = CoreOf(setup);
    return inner != nullptr ? inner->option_number(inner, name) : 0;
  };
  opening.allgather = SetupAllgather;
  opening.check = SetupCheck;
  if (accelerator != nullptr) {
    opening.device = accelerator->device();
    accelerator->Select();
  }
  opening.core = core;
  core_host->fail(PLAIT_ERROR_SYSTEM, "");  // Clears this thread's reason.
  const plait_status status =
      CallPlugin("open", [&] { return loaded_plugin.table.open(&opening, &opening.transport); });
  opening.core = nullptr;
  opening.status = status;
  const bool was_told = opening.allgather_status != PLAIT_OK || opening.check_status != PLAIT_OK;
  EXPECT_TRUE(status == PLAIT_OK || was_told || *plait_error_message() != '\0')
      << "open failed with " << StatusName(status) << ", and gave no reason through host->fail";
  return status;
}

const plait_plugin* StandInEntry(const plait_host* core) {
  static plait_host host;
  core_host = core;
  host = *core;
  host.complete = Driver::OnComplete;
  host.enqueued = Driver::OnEnqueued;
  host.failing = Driver::OnFailing;
  const plait_plugin* const original =
      CallPlugin("entry point", [] { return plugin_entry(&host); });
  if (original == nullptr) return nullptr;
  loaded_plugin.original = original;
  std::memcpy(&loaded_plugin.table, original,
              std::min<size_t>(original->struct_size, sizeof(plait_plugin)));
  // No operation is ever run on a stand-in's group.
  static const plait_plugin stand_in{
      .struct_size = sizeof(plait_plugin),
      .abi_major = PLAIT_ABI_MAJOR,
      .abi_minor = PLAIT_ABI_MINOR,
      .name = loaded_plugin.table.name,
      .options = loaded_plugin.table.options,
      .open = OpenWithinStandIn,
      .close = [](plait_transport*) {},
      .post = [](plait_transport*, const plait_task* const*, uint64_t) {},
      .progress = [](plait_transport*) { return 0; },
      .abort = [](plait_transport*) {},
      .probe = loaded_plugin.table.probe};
  return &stand_in;
}

// Under shm+NAME, the run's options may have some of shm's, which the plugin does not take.
std::string OptionsOfThePlugin(const std::string& given) {
  static const std::string inherited = [] {
    const char* const variable = std::getenv("PLAIT_OPTIONS");
    const std::string text = variable != nullptr ? variable : "";
    unsetenv("PLAIT_OPTIONS");
    return text;
  }();
  const plait_backend_info info = tools::DescribeBackend(loaded_plugin.table.name);
  std::string options;
  std::istringstream settings(inherited + "," + given);
  for (std::string setting; std::getline(settings, setting, ',');) {
    const std::string name = tools::Fold(setting.substr(0, setting.find('=')));
    for (const plait_option* const* option = info.options; *option != nullptr; ++option) {
      if (tools::Fold((*option)->name) == name) options.append(setting).append(",");
    }
  }
  return options;
}

}  // namespace

const LoadedPlugin& LoadPlugin(Rank& rank) {
  if (plugin_entry != nullptr) return loaded_plugin;
  // As the core does it.
  void* const library = dlopen(std::filesystem::canonical(rank.plugin_path()).c_str(),
                               RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void* const entry = library != nullptr ? dlsym(library, "plait_plugin_entry") : nullptr;
  if (entry == nullptr) throw std::runtime_error(dlerror());
  plugin_entry = reinterpret_cast<plait_plugin_entry_function>(entry);
  Check(plait_backend_register(StandInEntry));
  if (loaded_plugin.Has(PLAIT_CAPABILITY_ON_DEVICE)) {
    const void* const provider = loaded_plugin.table.extension(PLAIT_MEMORY_PROVIDER_EXTENSION);
    accelerator = new tools::Accelerator(static_cast<const plait_memory_provider*>(provider),
                                         rank.device().value_or(0));
  }
  return loaded_plugin;
}

Opening::Opening(Rank& rank, int give_up_after) : plait_setup{}, allgathers_left(give_up_after) {
  static int openings = 0;
  LoadPlugin(rank);
  GroupConfig config = rank.config();
  config.name = "opening " + std::to_string(++openings);
  config.backend = loaded_plugin.table.name;
  config.options = OptionsOfThePlugin(config.options);
  current_opening = this;
  try {
    stand_in = Group::Create(config);
  } catch (const Error& failure) {
    error = failure;
  }
  current_opening = nullptr;
}

}  // namespace plait::conformance
