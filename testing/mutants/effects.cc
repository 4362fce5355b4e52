#include "testing/mutants/effects.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "testing/mutants/random.h"

namespace plait::mutants {
namespace {

// ---- Where effects apply ------------------------------------------------------------------------

bool Always(const Call& /*call*/) { return true; }
bool Writes(const Call& call) { return call.written_blocks > 0; }
bool Reduces(const Call& call) { return Writes(call) && call.reduces(); }
bool ReducesFloats(const Call& call) { return Reduces(call) && call.floating(); }
bool Receives(const Call& call) { return call.kind == PLAIT_RECV; }
bool Compares(const Call& call) {
  return call.reduction == PLAIT_MIN || call.reduction == PLAIT_MAX;
}
bool WritesExactly(const Call& call) {
  return Writes(call) && (!ReducesFloats(call) || (Compares(call) && !call.scaled));
}
bool DependsOnSign(const Call& call) {
  const TypeTraits::Family family = kTypes[call.type].family;
  return Reduces(call) && call.ranks > 1 && (Compares(call) || call.reduction == PLAIT_AVERAGE) &&
         (family == TypeTraits::kSigned || family == TypeTraits::kUnsigned);
}
// In place, the byte beside the shorter buffer may belong to the longer one.
bool Unnested(const Call& call) {
  return !call.in_place || call.traits().input == call.traits().output;
}
bool InputHasEdges(const Call& call) { return call.input.used && Unnested(call); }
bool OutputHasEdges(const Call& call) { return call.output.used && Unnested(call); }
bool InputIsConstant(const Call& call) { return call.input.used && !call.in_place; }

// ---- Data ---------------------------------------------------------------------------------------

enum class Place : uint8_t { kFirst, kLast, kRandom };

// Empty if a receive got less than an element.
Bytes ElementAt(const Job& job, Place place) {
  const std::vector<Bytes> blocks = job.WrittenBlocks();
  Random random(job.salt);
  const auto choose = [&](uint64_t count) {
    return place == Place::kFirst ? 0 : place == Place::kLast ? count - 1 : random.Below(count);
  };
  const Bytes block = blocks.empty() ? Bytes() : blocks[choose(blocks.size())];
  const uint64_t count = block.size() / job.element_bytes;
  return count == 0 ? Bytes() : block.subspan(choose(count) * job.element_bytes, job.element_bytes);
}

// Flips an integer's second highest bit, and the highest of a float's exponent.
template <Place Where>
void CorruptElement(Job& job, plait_outcome& /*outcome*/) {
  const Bytes element = ElementAt(job, Where);
  if (!element.empty()) element.back() ^= std::byte(job.type == PLAIT_BOOL ? 0x01 : 0x40);
}

void FlipLowBit(Job& job, plait_outcome& /*outcome*/) {
  const Bytes element = ElementAt(job, Place::kRandom);
  if (!element.empty()) element.front() ^= std::byte{1};
}

void SaveOutput(Job& job) {
  for (const Bytes block : job.WrittenBlocks()) job.saved.emplace_back(block.begin(), block.end());
}

void RestoreOutput(Job& job, plait_outcome& /*outcome*/) {
  auto saved = job.saved.begin();
  for (const Bytes block : job.WrittenBlocks()) {
    std::copy_n((saved++)->begin(), block.size(), block.begin());
  }
}

void RestoreTail(Job& job, plait_outcome& /*outcome*/) {
  const std::vector<Bytes> blocks = job.WrittenBlocks();
  if (blocks.empty()) return;
  const Bytes last = blocks.back();
  const uint64_t start = (last.size() - 1) / 64 * 64;
  std::memcpy(&last[start], &job.saved.back()[start], last.size() - start);
}

Bytes FirstPage(const Job& job) {
  const std::vector<Bytes> blocks = job.WrittenBlocks();
  return blocks.empty() ? Bytes() : blocks[0].first(std::min(blocks[0].size(), kPageBytes));
}

// As a staging buffer would.
void RememberOutput(Job& job) {
  job.group.previous_output.resize(kPageBytes);
  std::ranges::copy(FirstPage(job), job.group.previous_output.begin());
}

void RepeatOutput(Job& job, plait_outcome& /*outcome*/) {
  job.group.previous_output.resize(kPageBytes);
  const Bytes page = FirstPage(job);
  std::swap_ranges(page.begin(), page.end(), job.group.previous_output.begin());
}

void SwapBlocks(Job& job, plait_outcome& /*outcome*/) {
  const std::vector<Bytes> blocks = job.WrittenBlocks();
  const uint64_t bytes = std::min(blocks.front().size(), blocks.back().size());
  std::ranges::swap_ranges(blocks.front().first(bytes), blocks.back());
}

void PackBlocks(Job& job) {
  job.packed_offsets.resize(2 * job.group.size);
  const auto pack = [&](const uint64_t* counts, uint64_t* offsets) -> const uint64_t* {
    if (counts == nullptr) return nullptr;
    for (int rank = 1; rank < job.group.size; ++rank) {
      offsets[rank] = offsets[rank - 1] + counts[rank - 1];
    }
    return offsets;
  };
  job.input_offsets = pack(job.input_counts, job.packed_offsets.data());
  job.output_offsets = pack(job.output_counts, &job.packed_offsets[job.group.size]);
}

// ---- Arithmetic ---------------------------------------------------------------------------------

// Masks of a float's fields.
struct Fields {
  uint64_t exponent;
  uint64_t fraction;
};

using BitMap = uint64_t (*)(uint64_t bits, Fields fields);

uint64_t FlushSubnormal(uint64_t bits, Fields fields) {
  return (bits & fields.exponent) == 0 ? bits & ~fields.fraction : bits;
}
uint64_t DropNan(uint64_t bits, Fields fields) {
  return (bits & (fields.exponent | fields.fraction)) > fields.exponent ? 0 : bits;
}
uint64_t ClampInfinity(uint64_t bits, Fields fields) {
  return (bits & (fields.exponent | fields.fraction)) == fields.exponent ? bits - 1 : bits;
}
// Keeps about as much as the next narrower type would.
uint64_t Narrow(uint64_t bits, Fields fields) {
  if (fields.fraction == 0) return bits & UINT32_MAX;
  if ((bits & fields.exponent) == fields.exponent) return bits;
  return bits & ~(fields.fraction >> (fields.fraction > UINT32_MAX ? 23 : 10));
}

// Whether the map changes any element. Only with `Store` does it write them.
template <typename Word, BitMap Map, bool Store>
bool MapWords(Bytes block, int fraction_bits) {
  const uint64_t fraction = (uint64_t{1} << fraction_bits) - 1;
  const Fields fields{static_cast<Word>(~Word{}) >> 1 & ~fraction, fraction};
  for (uint64_t at = 0; at < block.size(); at += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, &block[at], sizeof(Word));
    const auto mapped = static_cast<Word>(Map(word, fields));
    if (mapped == word) continue;
    if (!Store) return true;
    std::memcpy(&block[at], &mapped, sizeof(Word));
  }
  return false;
}

// A reduction's output is one block.
template <BitMap Map, bool Store>
bool MapResult(const Job& job) {
  const auto map = job.element_bytes == 2   ? MapWords<uint16_t, Map, Store>
                   : job.element_bytes == 4 ? MapWords<uint32_t, Map, Store>
                                            : MapWords<uint64_t, Map, Store>;
  return map(job.OutputExtent(), kTypes[job.type].fraction_bits);
}

template <BitMap Map>
constexpr Effect Mapping(const char* name, int weight, const char* words,
                         bool (*applies)(const Call&)) {
  return {name,
          Effect::kArithmetic,
          weight,
          words,
          applies,
          nullptr,
          [](Job& job, plait_outcome& /*outcome*/) { MapResult<Map, true>(job); },
          MapResult<Map, false>};
}

bool ReducesWideType(const Call& call) {
  return Reduces(call) && (call.element_bytes() == 8 || call.type == PLAIT_FLOAT32);
}

// Each unsigned type follows its signed one.
void SwapSignedness(Job& job) { job.type ^= 1; }

// ---- Memory -------------------------------------------------------------------------------------

void Touch(const std::byte* byte) {
  [[maybe_unused]] const std::byte value = *static_cast<const volatile std::byte*>(byte);
}

void Invert(std::byte* byte) {
  volatile auto* const target = reinterpret_cast<volatile unsigned char*>(byte);
  *target = ~*target;
}

std::byte* End(Bytes bytes) { return bytes.data() + bytes.size(); }

void WriteInputAndRestore(Job& job) {
  Invert(job.InputExtent().data());
  Invert(job.InputExtent().data());
}

void ScheduleLateWrite(Job& job, plait_outcome& /*outcome*/) {
  const Bytes element = ElementAt(job, Place::kLast);
  if (element.empty()) return;
  job.group.late_target = &element.back();
  job.group.late_value = element.back();
}

// ---- The process --------------------------------------------------------------------------------

void SetFlushToZero(Job& /*job*/) {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

void BlockSignal(Job& /*job*/) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void Hang(Job& /*job*/) {
  for (;;) pause();
}

// The weights add up to 100.
constexpr auto kEffects = std::to_array<Effect>({
    {"first_element", Effect::kData, 4, "the first element of the output is wrong", Writes, nullptr,
     CorruptElement<Place::kFirst>},
    {"last_element", Effect::kData, 5, "the last element of the output is wrong", Writes, nullptr,
     CorruptElement<Place::kLast>},
    {"random_element", Effect::kData, 5, "a random element of the output is wrong", Writes, nullptr,
     CorruptElement<Place::kRandom>},
    {"low_bit", Effect::kData, 4, "the lowest bit of an exact result is wrong", WritesExactly,
     nullptr, FlipLowBit},
    {"dropped_tail", Effect::kData, 6, "the output's last piece of up to 64 bytes is not written",
     Writes, SaveOutput, RestoreTail},
    {"unwritten", Effect::kData, 4, "the output is not written", Writes, SaveOutput, RestoreOutput},
    {"stale", Effect::kData, 4, "the output starts with that of the previous call", Writes, nullptr,
     RepeatOutput, nullptr, RememberOutput},
    {"swapped_blocks", Effect::kData, 2, "two ranks' blocks of the output are swapped",
     [](const Call& call) { return call.written_blocks > 1; }, nullptr, SwapBlocks},
    {"ignored_offsets", Effect::kData, 1, "offsets are ignored",
     [](const Call& call) { return call.offsets && !call.in_place; }, PackBlocks},

    {"signedness", Effect::kArithmetic, 4, "integers are reduced with the wrong signedness",
     DependsOnSign, SwapSignedness},
    Mapping<FlushSubnormal>("subnormals", 3, "subnormal results are flushed to zero",
                            ReducesFloats),
    Mapping<DropNan>("nan", 3, "a NaN result becomes zero", ReducesFloats),
    Mapping<ClampInfinity>("infinity", 1, "an infinite result becomes finite", ReducesFloats),
    Mapping<Narrow>("narrowed", 2, "results pass through a narrower type", ReducesWideType),
    {"ignored_scale", Effect::kArithmetic, 1, "the scale is ignored",
     [](const Call& call) { return Reduces(call) && call.scaled; },
     [](Job& job) { job.scale = 1; }},
    {"undivided", Effect::kArithmetic, 1, "an average is not divided",
     [](const Call& c) { return Reduces(c) && c.reduction == PLAIT_AVERAGE && c.ranks > 1; },
     [](Job& job) { job.reduction = PLAIT_SUM; }},

    {"write_after", Effect::kMemory, 5, "the byte after the output is written", OutputHasEdges,
     nullptr, [](Job& job, plait_outcome&) { Invert(End(job.OutputExtent())); }},
    {"write_before", Effect::kMemory, 2, "the byte before the output is written", OutputHasEdges,
     nullptr, [](Job& job, plait_outcome&) { Invert(job.OutputExtent().data() - 1); }},
    {"read_after", Effect::kMemory, 4, "the byte after the input is read", InputHasEdges,
     [](Job& job) { Touch(End(job.InputExtent())); }, nullptr, nullptr, nullptr, Effect::kInputEnd},
    {"read_before", Effect::kMemory, 2, "the byte before the input is read", InputHasEdges,
     [](Job& job) { Touch(job.InputExtent().data() - 1); }, nullptr, nullptr, nullptr,
     Effect::kInputStart},
    {"input_changed", Effect::kMemory, 4, "the last byte of the input is changed", InputIsConstant,
     nullptr, [](Job& job, plait_outcome&) { Invert(End(job.InputExtent()) - 1); }},
    {"input_restored", Effect::kMemory, 2, "the input is written and then restored",
     InputIsConstant, WriteInputAndRestore},
    {.name = "early_send",
     .family = Effect::kMemory,
     .weight = 2,
     .words = "a send completes before its buffer is read",
     .applies = [](const Call& call) { return call.kind == PLAIT_SEND && call.input.used; },
     .before = [](Job& job) { job.completes_early = true; },
     .needs_idle_progress = true},
    {"late_write", Effect::kMemory, 2, "the output's last byte is written again in the next call",
     Writes, nullptr, ScheduleLateWrite},

    {"length", Effect::kMatching, 3, "a receive reports the wrong length", Receives, nullptr,
     [](Job&, plait_outcome& outcome) {
       outcome.bytes = outcome.bytes == 0 ? 1 : outcome.bytes - 1;
     }},
    {"source", Effect::kMatching, 2, "a receive reports the wrong source", Receives, nullptr,
     [](Job& job, plait_outcome& outcome) { outcome.peer = (outcome.peer + 1) % job.group.size; }},
    {"reordered", Effect::kMatching, 2, "a receive is matched before the one ahead of it",
     [](const Call& call) { return call.queued; }, [](Job& job) { job.overtakes = true; }},

    {"error", Effect::kFailure, 4, "the call fails for no reason", Always, nullptr,
     [](Job&, plait_outcome& outcome) { outcome.status = PLAIT_ERROR_SYSTEM; }},
    {"crash", Effect::kFailure, 4, "the plugin crashes", Always, [](Job&) { std::abort(); }},
    {"hang", Effect::kFailure, 3, "the plugin hangs", Always, Hang},

    {"flush_to_zero", Effect::kProcess, 3, "flush-to-zero is left on", Always, SetFlushToZero},
    {"rounding", Effect::kProcess, 2, "rounding toward zero is left on", Always,
     [](Job&) { std::fesetround(FE_TOWARDZERO); }},
    {"handler", Effect::kProcess, 1, "a handler of SIGPIPE is left installed", Always,
     [](Job&) { std::signal(SIGPIPE, [](int) {}); }},
    {"signal_mask", Effect::kProcess, 1, "SIGPIPE is left blocked", Always, BlockSignal},
    {"descriptor", Effect::kProcess, 2, "a descriptor is leaked", Always,
     [](Job&) { open("/dev/null", O_RDONLY | O_CLOEXEC); }},
});

}  // namespace

std::span<const Effect> Effects() { return kEffects; }

}  // namespace plait::mutants
