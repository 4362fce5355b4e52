#include "testing/conformance/age/support.h"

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
  const Space space(campaign);
  Random random(rank.seed(), Scramble(group.size(), ++stream));
  const uint64_t end = ByLevel(rank, 256 * kKiB, 2 * kMiB, 8 * kMiB);
  for (uint64_t call = 0; call < calls; ++call) {
    rank.NoteProgress();
    Point point = AnyPoint();
    if (kind) point[kKind] = Space::NumberOf(*kind);
    space.Complete(point, random);
    const uint64_t bytes = DrawBytes(1, end, BytesOf(point[kType]), random);
    if (auto result = Works(group, space.At(point, bytes, random).spec); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace plait::conformance
