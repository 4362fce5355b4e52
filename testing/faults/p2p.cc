// Bugs in send and receive.
#include <algorithm>

#include "testing/faults/fault.h"

namespace plait::faults {
namespace {

void CompleteLargeSendsAtOnce(Job& job) {
  if (job.kind == PLAIT_SEND && job.bytes() >= (2 << 20)) job.HandBack();
}

void RefuseAnySource(Job& job) {
  constexpr plait_outcome kRefusal{.struct_size = sizeof(plait_outcome),
                                   .status = PLAIT_ERROR_SYSTEM,
                                   .message = "peer -1 is out of range"};
  job.dropped = job.kind == PLAIT_RECV && job.peer == PLAIT_ANY_SOURCE;
  if (job.dropped) job.HandBack(&kRefusal);
}

void PostReceivesAsAStack(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  std::vector<const plait_task*> order(tasks, tasks + count);
  const auto receives =
      std::ranges::stable_partition(order, [](auto* task) { return task->kind != PLAIT_RECV; });
  std::ranges::reverse(receives);
  Post(self, order.data(), count);
}

void PostAndWait(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  Post(self, tasks, count);
  while (self->tasks != 0) shm->progress(self->inner);
}

constexpr auto kP2pFaults = std::to_array<Fault>({
    {.name = "ignored_tags", .before = [](Job& job) { job.tag = 0; }},
    {.name = "tags_of_16_bits", .before = [](Job& job) { job.tag &= UINT16_MAX; }},
    {.name = "reordered_messages",
     .table = [](plait_plugin& plugin) { plugin.post = PostReceivesAsAStack; }},
    {.name = "completion_too_early", .before = CompleteLargeSendsAtOnce},
    {.name = "length_of_the_buffer",
     .after = [](Job& job, plait_outcome& outcome) { outcome.bytes = job.bytes(); }},
    {.name = "silent_truncation",
     .after = [](Job& job,
                 plait_outcome& outcome) { outcome.bytes = std::min(outcome.bytes, job.bytes()); }},
    {.name = "any_source_is_absent", .before = RefuseAnySource},
    {.name = "blocking_post", .table = [](plait_plugin& plugin) { plugin.post = PostAndWait; }},
});

}  // namespace

std::span<const Fault> P2pFaults() { return kP2pFaults; }

}  // namespace plait::faults
