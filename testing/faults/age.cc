// Bugs that take many calls, many pending tasks or a reused address to show.
#include <sys/mman.h>

#include <cstring>
#include <set>
#include <utility>

#include "testing/faults/fault.h"

namespace plait::faults {
namespace {

void Refuse(Job& job, const char* why) {
  const plait_outcome refusal{sizeof(plait_outcome), PLAIT_ERROR_SYSTEM, -1, 0, 0, why};
  job.dropped = true;
  job.HandBack(&refusal);
}

// Once, the result of an earlier call shows through.
template <plait_kind kKind>
void GoStaleAtTheWrap(Job& job, plait_outcome& /*outcome*/) {
  static uint16_t calls = 0;
  if (job.kind != kKind || job.bytes() == 0 || ++calls != 0) return;
  std::memset(job.output, 0, job.bytes());
}

void WrapOffsetAt32Bits(Job& job, plait_outcome& /*outcome*/) {
  static uint32_t offset = 0;
  if (job.kind != PLAIT_RECV) return;
  const uint32_t before = std::exchange(offset, offset + job.bytes());
  if (offset < before) std::memset(job.out() + job.bytes() - offset, 0, offset);
}

void KeepEveryTag(Job& job) {
  static std::set<uint32_t> tags;
  tags.insert(job.tag);
}

void LoseCreditOnTruncation(Job& job, plait_outcome& outcome) {
  static int credit = 1024;
  if (job.kind != PLAIT_RECV || outcome.bytes <= job.bytes() || --credit > 0) return;
  outcome = {sizeof(plait_outcome), PLAIT_ERROR_SYSTEM, -1, 0, 0, "no receive buffer is left"};
}

void HoldFewTasks(Job& job) {
  if (job.group->tasks >= 4096) Refuse(job, "the table of tasks is full");
}

// The 257th group has the first one's number, and is taken for one that has failed.
void NumberGroupsIn8Bits(plait_plugin& plugin) {
  plugin.open = [](const plait_setup* setup, plait_transport** transport) {
    static int opened = 0;
    const plait_status status = Open(setup, transport);
    if (status == PLAIT_OK && ++opened == 257) shm->abort((*transport)->inner);
    return status;
  };
}

// Looks registrations up by address alone, so after a remapping the data lands in the old pages. A
// page that is not resident is taken to be newly mapped.
void TrustOldRegistrations(Job& job) {
  static std::set<void*> registered;
  static std::vector<std::byte> old_pages;
  if (job.kind != PLAIT_RECV || job.bytes() < 100'000 || registered.insert(job.output).second)
    return;
  unsigned char resident = 1;
  if (mincore(job.output, 1, &resident) != 0 || resident != 0) return;
  old_pages.resize(job.bytes());
  job.output = old_pages.data();
}

// A large send completes once it is copied, and closing drops the copies that have yet to leave.
void CompleteOnceCopied(Job& job) {
  if (job.kind != PLAIT_SEND || job.bytes() < 100'000) return;
  job.words.resize(job.bytes() / sizeof(uint64_t) + 1);
  job.input = std::memcpy(job.words.data(), job.input, job.bytes());
  job.HandBack();
}

constexpr auto kAgeFaults = std::to_array<Fault>({
    {.name = "broadcast_counter_of_16_bits", .after = GoStaleAtTheWrap<PLAIT_BROADCAST>},
    {.name = "message_counter_of_16_bits", .after = GoStaleAtTheWrap<PLAIT_RECV>},
    {.name = "offset_of_32_bits", .after = WrapOffsetAt32Bits},
    {.name = "tags_are_never_forgotten", .before = KeepEveryTag},
    {.name = "truncation_leaks_credit", .after = LoseCreditOnTruncation},
    {.name = "table_of_4096_tasks", .before = HoldFewTasks},
    {.name = "group_number_of_8_bits", .table = NumberGroupsIn8Bits},
    {.name = "stale_registration", .before = TrustOldRegistrations},
    {.name = "close_drops_buffered_sends", .before = CompleteOnceCopied},
});

}  // namespace

std::span<const Fault> AgeFaults() { return kAgeFaults; }

}  // namespace plait::faults
