#include "testing/conformance/age/support.h"

#include "testing/conformance/drawn/caller.h"
#include "testing/conformance/generator/space.h"

namespace plait::conformance {

void AddRingMessages(Workload& work, const Group& group, Call call) {
  const int self = group.rank();
  Call send = call;
  send.kind = PLAIT_SEND;
  send.peer = (self + 1) % group.size();
  send.any_source = false;
  call.kind = PLAIT_RECV;
  call.peer = (self + group.size() - 1) % group.size();
  work.Add(self == 0 ? send : call);
  work.Add(self == 0 ? call : send);
}

void AddCall(Workload& work, const Group& group, plait_kind kind, uint64_t number, uint64_t bytes) {
  if (kind == PLAIT_SEND) {
    AddRingMessages(work, group, {.number = number, .bytes = bytes});
  } else {
    work.Add(VariedCall(kind, number, bytes, group.size()));
  }
}

::testing::AssertionResult RandomCallsWork(Rank& rank, const Group& group, uint64_t calls,
                                           std::optional<plait_kind> kind) {
  static uint64_t stream = 0;
  Campaign campaign = rank.campaign();
  campaign.groups = {group.size()};
  const Space space(campaign, kind);
  Random random(rank.seed(), Scramble(group.size(), ++stream));
  const uint64_t end = ByLevel(rank, 256 * kKiB, 2 * kMiB, 8 * kMiB);
  std::vector<Draw> draws;
  while (draws.size() < calls) draws.push_back({rank.group(), space.Any(end, random).spec});
  return DrawsWork(rank, group, draws);
}

}  // namespace plait::conformance
