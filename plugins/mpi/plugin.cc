// The mpi backend's entry: sends and receives over Open MPI. The core builds the collectives.
// Like a vendor's plugin, it uses only Plait's installed headers, apart from the lock annotations.
#include "plait/plugin.h"

#include <memory>

#include "plait/error.hpp"
#include "plugins/mpi/setup.h"
#include "plugins/mpi/signals.h"
#include "plugins/mpi/transport.h"

struct plait_transport : plait::mpi::Transport {
  using Transport::Transport;
};

namespace plait::mpi {
namespace {

const plait_host* plugin_host = nullptr;

plait_status OpenTransport(const plait_setup* setup, plait_transport** result) {
  try {
    auto transport = std::make_unique<plait_transport>(*plugin_host, *setup);
    transport->Connect(*setup);
    *result = transport.release();
    return PLAIT_OK;
  } catch (const SetupFailure& failure) {
    return failure.status;
  } catch (const Error& error) {
    return plugin_host->fail(error.status(), error.what());
  } catch (const std::exception& error) {
    return plugin_host->fail(PLAIT_ERROR_SYSTEM, error.what());
  }
}

void PostTasks(plait_transport* transport, const plait_task* const* tasks, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) transport->Post(tasks[i]);
}

constexpr plait_option kPrivateJobOption = {
    .struct_size = sizeof(plait_option),
    .type = PLAIT_OPTION_TEXT,
    .name = "private_job",
    .default_value = "auto",
    .help = "Start a private mpirun: auto, if none started the ranks; on, for their children too",
};
constexpr const plait_option* kOptions[] = {&kPrivateJobOption, nullptr};

constexpr plait_plugin kPlugin = {
    .struct_size = sizeof(plait_plugin),
    .abi_major = PLAIT_ABI_MAJOR,
    .abi_minor = PLAIT_ABI_MINOR,
    .name = "mpi",
    .version = "0.1.0",
    .wire_version = 1,
    .capabilities = PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ANY_SOURCE,
    .options = kOptions,
    .open = OpenTransport,
    .close = [](plait_transport* transport) { delete transport; },
    .post = PostTasks,
    .progress = [](plait_transport* transport) -> int32_t { return transport->Progress(); },
    .abort = [](plait_transport* transport) { transport->Abort(); },
    .cancel = [](plait_transport* transport, const plait_task* task) { transport->Cancel(task); },
};

}  // namespace
}  // namespace plait::mpi

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  plait::mpi::plugin_host = host;
  plait::mpi::RestoreHandlersAfterLoad();
  return &plait::mpi::kPlugin;
}
