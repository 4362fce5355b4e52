// Bugs that show only with some combination of arguments, sizes or values.
#include <cmath>
#include <cstring>

#include "testing/faults/fault.h"

namespace plait::faults {
namespace {

void CompareLargeBytesAsSigned(Job& job) {
  if (job.type == PLAIT_UINT8 && job.reduction == PLAIT_MAX && job.bytes() >= 65536) {
    job.type = PLAIT_INT8;
  }
}

template <float (*kChange)(float)>
void ChangeSums(Job& job, plait_outcome& /*outcome*/) {
  if (job.kind != PLAIT_ALLREDUCE || job.type != PLAIT_FLOAT32 || job.reduction != PLAIT_SUM)
    return;
  for (uint64_t at = 0; at < job.bytes(); at += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, job.out() + at, sizeof(value));
    value = kChange(value);
    std::memcpy(job.out() + at, &value, sizeof(value));
  }
}

float Flush(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? value * 0 : value; }
float AddToZero(float value) { return value == 0 ? 0 : value; }

void ReadOneMoreByte(Job& job) {
  if (job.kind != PLAIT_ALLREDUCE) return;
  job.words = {static_cast<const volatile uint8_t*>(job.input)[job.bytes()]};
}

void BorrowTheInput(Job& job) {
  if (job.kind != PLAIT_ALLREDUCE) return;
  auto* const first = static_cast<volatile char*>(const_cast<void*>(job.input));
  *first = static_cast<char>(*first);
}

void WriteTheLastOutputAgain(Job& job) {
  static volatile std::byte* last = nullptr;
  if (last != nullptr) *last = static_cast<std::byte>(*last);
  last = job.kind == PLAIT_ALLREDUCE ? job.out() : nullptr;
}

// A size that no protocol handles, as when one path tests for < and the other for >.
template <uint64_t kBytes>
void FallBetweenTwoProtocols(Job& job, plait_outcome& /*outcome*/) {
  if (job.kind == PLAIT_ALLREDUCE && job.bytes() == kBytes) std::memset(job.output, 0x11, kBytes);
}

void FailTheThousandthCall(Job& /*job*/, plait_outcome& outcome) {
  static int calls = 0;
  if (++calls != 1000) return;
  outcome.status = PLAIT_ERROR_SYSTEM;
  outcome.message = "the link is too hot";
}

constexpr auto kCornerFaults = std::to_array<Fault>({
    {.name = "signed_when_large", .before = CompareLargeBytesAsSigned},
    {.name = "flushed_subnormals", .after = ChangeSums<Flush>},
    {.name = "flushes_and_says_so",
     .after = ChangeSums<Flush>,
     .table = [](plait_plugin& plugin) { plugin.capabilities &= ~PLAIT_CAPABILITY_SUBNORMALS; }},
    {.name = "lost_negative_zero", .after = ChangeSums<AddToZero>},
    {.name = "read_past_the_end", .before = ReadOneMoreByte},
    {.name = "borrowed_input", .before = BorrowTheInput},
    {.name = "late_write", .before = WriteTheLastOutputAgain},
    {.name = "gap_at_12000_bytes", .after = FallBetweenTwoProtocols<12000>},
    {.name = "overheating", .after = FailTheThousandthCall},
});

}  // namespace

std::span<const Fault> CornerFaults() { return kCornerFaults; }

}  // namespace plait::faults
