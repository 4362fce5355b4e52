// Bugs in loading, opening, waiting and aborting.
#include <fcntl.h>

#include <chrono>
#include <csignal>
#include <cstring>

#include "testing/faults/fault.h"

namespace plait::faults {
namespace {

void IgnoreAborts(plait_plugin& plugin) {
  plugin.abort = [](plait_transport* /*self*/) {};
  plugin.cancel = nullptr;
  plugin.fail_peer = [](plait_transport* /*self*/, int32_t /*peer*/) {};
}

void AbortForOnePeer(plait_plugin& plugin) {
  plugin.cancel = nullptr;
  plugin.fail_peer = [](plait_transport* self, int32_t /*peer*/) { shm->abort(self->inner); };
}

void LeakADescriptor(plait_plugin& plugin) {
  plugin.open = [](const plait_setup* setup, plait_transport** transport) {
    open("/dev/null", O_RDONLY | O_CLOEXEC);
    return Open(setup, transport);
  };
}

// The library gives up on a late peer, whatever the caller's deadline.
void TimeOutByItself(plait_plugin& plugin) {
  plugin.arm = nullptr;
  plugin.progress = [](plait_transport* self) {
    using Clock = std::chrono::steady_clock;
    static Clock::time_point last_moved = Clock::now();
    const auto moved = shm->progress(self->inner);
    if (moved != 0 || self->tasks == 0) last_moved = Clock::now();
    if (Clock::now() - last_moved > std::chrono::seconds(2)) shm->abort(self->inner);
    return moved;
  };
}

// The library numbers its contexts in each process, and takes the numbers to agree.
void NumberGroupsLocally(plait_plugin& plugin) {
  plugin.open = [](const plait_setup* setup, plait_transport** transport) {
    static int opened = 0;
    static bool agree = true;
    const auto compare = [](void* /*context*/, const void* theirs, uint64_t /*bytes*/) {
      agree = agree && std::memcmp(theirs, &opened, sizeof(opened)) == 0;
    };
    const plait_status status =
        setup->allgather(setup, &++opened, sizeof(opened), compare, nullptr);
    if (status != PLAIT_OK) return status;
    return agree ? Open(setup, transport) : host->fail(PLAIT_ERROR_SYSTEM, "no such context");
  };
}

constexpr auto kLifeCycleFaults = std::to_array<Fault>({
    {.name = "ignored_abort", .table = IgnoreAborts},
    {.name = "peer_isolation_is_absent", .table = AbortForOnePeer},
    {.name = "own_timeout", .table = TimeOutByItself},
    {.name = "groups_numbered_locally", .table = NumberGroupsLocally},
    {.name = "leak", .table = LeakADescriptor},
    {.name = "stolen_signal",
     .table = [](plait_plugin& /*plugin*/) { std::signal(SIGBUS, [](int /*signal*/) {}); }},
});

}  // namespace

std::span<const Fault> LifeCycleFaults() { return kLifeCycleFaults; }

}  // namespace plait::faults
