// Bugs in native collectives.
#include <algorithm>
#include <csignal>
#include <cstring>
#include <numeric>

#include "testing/faults/fault.h"

namespace plait::faults {
namespace {

void KeepCountInAnInt(Job& job) { job.count &= INT32_MAX; }

void WriteOneMore(Job& job, plait_outcome& /*outcome*/) {
  if (job.kind == PLAIT_ALLGATHER) job.out()[job.group->size * job.bytes()] = {};
}

void AccumulateInTheInput(Job& job, plait_outcome& /*outcome*/) {
  if (job.kind != PLAIT_REDUCE || job.peer != job.group->rank) return;
  std::memmove(const_cast<void*>(job.input), job.output, job.bytes());
}

void AssumeRootZero(Job& job) {
  if (job.kind != PLAIT_BROADCAST) return;
  if (job.group->rank == 0 && job.peer != 0) job.input = job.output;
  job.peer = 0;
}

void AssumePackedBlocks(Job& job) {
  if (job.kind != PLAIT_ALLGATHERV) return;
  job.words.resize(job.group->size);
  std::exclusive_scan(job.output_counts, job.output_counts + job.group->size, job.words.begin(),
                      uint64_t{0});
  job.output_offsets = job.words.data();
}

void ClearTheOutputFirst(Job& job) {
  if (job.kind == PLAIT_ALLREDUCE) std::memset(job.output, 0, job.bytes());
}

void AssumeAlignment(Job& job) {
  if (job.kind != PLAIT_ALLREDUCE) return;
  const uintptr_t excess = reinterpret_cast<uintptr_t>(job.input) % job.element_bytes;
  job.input = static_cast<const char*>(job.input) - excess;
}

void PassTheBarrier(Job& job) {
  job.dropped = job.kind == PLAIT_BARRIER;
  if (job.dropped) job.HandBack();
}

void PlaceOwnBlockByWorldRank(Job& job, plait_outcome& /*outcome*/) {
  if (job.kind != PLAIT_ALLGATHER || world_rank >= job.group->size) return;
  std::memmove(job.out() + world_rank * job.bytes(), job.input, job.bytes());
}

void SkipOwnBlock(Job& job, plait_outcome& /*outcome*/) {
  if (job.kind != PLAIT_ALLTOALL) return;
  std::memset(job.out() + job.group->rank * job.bytes(), 0, job.bytes());
}

void* current_output = nullptr;

void RememberTheOutputGlobally(Job& job) {
  if (job.kind != PLAIT_ALLREDUCE) return;
  current_output = job.output;
  job.words.resize(job.bytes() / sizeof(uint64_t) + 1);
  job.output = job.words.data();
}

void DeliverToTheCurrentOutput(Job& job, plait_outcome& /*outcome*/) {
  if (job.kind == PLAIT_ALLREDUCE) std::memcpy(current_output, job.output, job.bytes());
}

void CompareNothing(Job& job) {
  static constexpr plait_fingerprint kBlank{};
  if (job.fingerprint != nullptr) job.fingerprint = &kBlank;
}

void TouchTheRootsBuffer(Job& job) {
  if (job.kind == PLAIT_GATHER && job.peer != job.group->rank) std::raise(SIGSEGV);
}

void LoseATask(Job& job) { job.dropped = job.kind == PLAIT_SCATTER && job.count > 16; }

constexpr auto kCollectiveFaults = std::to_array<Fault>({
    {.name = "count_of_32_bits", .before = KeepCountInAnInt},
    {.name = "write_past_the_end", .after = WriteOneMore},
    {.name = "clobbered_input", .after = AccumulateInTheInput},
    {.name = "ignored_root", .before = AssumeRootZero},
    {.name = "ignored_offsets", .before = AssumePackedBlocks},
    {.name = "wrong_in_place", .before = ClearTheOutputFirst},
    {.name = "assumed_alignment", .before = AssumeAlignment},
    {.name = "barrier_does_not_wait", .before = PassTheBarrier},
    {.name = "global_for_group_rank", .after = PlaceOwnBlockByWorldRank},
    {.name = "own_block_left_out", .after = SkipOwnBlock},
    {.name = "state_shared_by_groups",
     .before = RememberTheOutputGlobally,
     .after = DeliverToTheCurrentOutput},
    {.name = "self_checking_is_absent", .before = CompareNothing},
    {.name = "crash", .before = TouchTheRootsBuffer},
    {.name = "hang", .before = LoseATask},
});

}  // namespace

std::span<const Fault> CollectiveFaults() { return kCollectiveFaults; }

}  // namespace plait::faults
