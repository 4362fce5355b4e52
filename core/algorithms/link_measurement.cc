// Two ranks time messages between them, and tell the others. They are partners in the butterfly's
// first round, so this needs no connection of its own.
#include <algorithm>
#include <utility>

#include "core/algorithms/two_level.h"
#include "core/os/clock.h"
#include "core/os/process.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

// The shortest time for `data` to reach the peer, and one byte to return. A try for which the peer
// is late is only longer, so it does not count.
Routine TimeRoundTrip(Team& team, int peer, Bytes data, uint64_t& nanoseconds) {
  const bool times = team.rank() < peer;
  nanoseconds = UINT64_MAX;
  for (int attempt = 0; attempt < kProbeTries; ++attempt) {
    const Clock::time_point start = Clock::now();
    times ? team.Send(peer, data) : team.Recv(peer, data);
    co_await team.Post();
    times ? team.Recv(peer, data.first(1)) : team.Send(peer, data.first(1));
    co_await team.Post();
    nanoseconds = std::min<uint64_t>(nanoseconds, (Clock::now() - start).count());
  }
}

// Only rank 0 sets `link`.
Routine TimeFirstPair(Team& team, LinkModel& link) {
  const int far = 1 << (Butterfly::Rounds(team) - 1);
  if (team.rank() != 0 && team.rank() != far) co_return;
  const Bytes data = team.Scratch(kLongProbeBytes);
  const int peer = far - team.rank();
  uint64_t long_ns = 0;
  uint64_t short_ns = 0;
  uint64_t byte_ns = 0;
  // The longest goes first, to open TCP's window.
  co_await TimeRoundTrip(team, peer, data, long_ns);
  co_await TimeRoundTrip(team, peer, data.first(kShortProbeBytes), short_ns);
  co_await TimeRoundTrip(team, peer, data.first(1), byte_ns);
  if (team.rank() != 0) co_return;
  const uint64_t extra_ns = long_ns > short_ns ? long_ns - short_ns : 1;
  link = LinkModel::Of(byte_ns / 2 + 1, (kLongProbeBytes - kShortProbeBytes) * 1000 / extra_ns + 1);
}

}  // namespace

Routine MeasureLink(Team& team, const plait_task& whole) {
  const Executor::ScratchScope scope(team.executor());
  LinkModel measured;
  if (team.topology() == nullptr) {
    co_await TimeFirstPair(team, measured);
  } else if (team.topology()->local_rank() == 0) {
    Team across_hosts(team, Rail(team, 0));
    co_await TimeFirstPair(across_hosts, measured);
  }
  const std::span<uint64_t> figures = team.HostArray<uint64_t>(2);
  figures[0] = measured.latency_ns;
  figures[1] = measured.bytes_per_us;
  // Any figures will do for this sum, which must not set off another measurement.
  const LinkModel pinned = std::exchange(team.link(), {1, 1});
  const plait_task sum = Uint64Task(PLAIT_ALLREDUCE, figures.data(), figures.data(), 2, whole);
  co_await RunUnchecked(team, sum);
  team.link() = {pinned.latency_ns != 0 ? pinned.latency_ns : figures[0],
                 pinned.bytes_per_us != 0 ? pinned.bytes_per_us : figures[1]};
  if (team.rank() == 0 && DebugEnabled()) {
    Debug(Cat("the network has a latency of ", team.link().latency_ns / 1000, " us, and moves ",
              team.link().bytes_per_us, " MB a second"));
  }
}

}  // namespace plait::core
