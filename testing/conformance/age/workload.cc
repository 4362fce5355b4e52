#include "testing/conformance/age/workload.h"

#include <cstring>
#include <map>
#include <numeric>
#include <sstream>

namespace plait::conformance {
namespace {

// In elements. It is prime, so calls that are a power of two apart have different data.
constexpr uint64_t kTapePeriod = 2039;

constexpr auto kFlavors = std::to_array<std::pair<plait_type, plait_reduction>>({
    {PLAIT_FLOAT32, PLAIT_SUM},
    {PLAIT_BFLOAT16, PLAIT_SUM},
    {PLAIT_INT32, PLAIT_SUM},
    {PLAIT_FLOAT16, PLAIT_SUM},
    {PLAIT_INT64, PLAIT_BIT_XOR},
    {PLAIT_UINT8, PLAIT_MAX},
    {PLAIT_FLOAT64, PLAIT_MIN},
});

void CopyFromTape(const std::vector<std::byte>& tape, uint64_t first, uint64_t count,
                  std::byte* to) {
  const uint64_t size = tape.size() / (2 * kTapePeriod);
  for (uint64_t done = 0; done < count; done += kTapePeriod) {
    std::memcpy(to + done * size, &tape[first % kTapePeriod * size],
                std::min(kTapePeriod, count - done) * size);
  }
}

}  // namespace

Call VariedCall(plait_kind kind, uint64_t number, uint64_t bytes, int ranks) {
  // A root stays for a few calls, so that it can run ahead of the others.
  return {.kind = kind,
          .number = number,
          .bytes = bytes,
          .peer = static_cast<int>(Scramble(number / 16, 2) % ranks),
          .in_place = Scramble(number, 3) % 4 == 0};
}

std::shared_ptr<std::byte[]> AllocateArena(uint64_t bytes, bool shared) {
  if (accelerator != nullptr) return accelerator->Allocate(bytes);
  if (shared) return Allocate<std::byte>(bytes);
  return std::make_shared_for_overwrite<std::byte[]>(bytes);
}

std::byte* Workload::Arena::Take(uint64_t bytes) {
  const uint64_t start = used;
  used += (bytes + 15) / 16 * 16;
  if (used > memory.size()) throw Error(PLAIT_ERROR_LIMIT, "the suite's own arena is too small");
  return memory.data() + start;
}

std::byte* Workload::Arena::OnHost(std::byte* address) {
  return accelerator == nullptr ? address : host_copy.data() + (address - memory.data());
}

void Workload::Arena::Store() {
  if (accelerator != nullptr) accelerator->CopyNow(memory.data(), host_copy.data(), used);
}

void Workload::Arena::Fetch() {
  if (accelerator != nullptr) accelerator->CopyNow(host_copy.data(), memory.data(), used);
}

Workload::Workload(Rank& rank, const Group& group, uint64_t bytes, bool shared)
    : Workload(rank, group) {
  inputs_.owned = AllocateArena(bytes, shared);
  outputs_.owned = AllocateArena(bytes, shared);
  UseArenas({inputs_.owned.get(), bytes}, {outputs_.owned.get(), bytes});
}

void Workload::UseArenas(std::span<std::byte> inputs, std::span<std::byte> outputs) {
  inputs_.memory = inputs;
  outputs_.memory = outputs;
  if (accelerator == nullptr) return;
  for (Arena* arena : {&inputs_, &outputs_}) arena->host_copy.resize(arena->memory.size());
}

// Floats are whole numbers whose sums bfloat16 holds, and so are exact in any order.
const Workload::Flavor& Workload::FlavorOf(uint64_t number) const {
  static std::array<std::array<Flavor, kFlavors.size()>, kMostWorkloadRanks> flavors;
  const int ranks = group_->size();
  const size_t choice = Scramble(number, data_seed) % kFlavors.size();
  Flavor& flavor = flavors.at(ranks - 1)[choice];
  if (!flavor.reduced.empty()) return flavor;
  const auto [type, reduction] = kFlavors[choice];
  flavor = {type, reduction, std::vector<Tape>(ranks)};
  const auto put = [size = BytesOf(type)](Tape& tape, uint64_t index, Bits bits) {
    tape.resize(2 * kTapePeriod * size);
    for (const uint64_t at : {index, index + kTapePeriod})
      std::memcpy(&tape[at * size], &bits, size);
  };
  std::vector<Bits> elements(ranks);
  for (uint64_t index = 0; index < kTapePeriod; ++index) {
    for (int rank = 0; rank < ranks; ++rank) {
      const uint64_t random = Scramble(Scramble(data_seed, choice), index * ranks + rank);
      elements[rank] = IsFloat(type) ? EncodeFloat(type, 1 + random % (256 / ranks))
                                     : random >> (64 - 8 * BytesOf(type));
      put(flavor.inputs[rank], index, elements[rank]);
    }
    put(flavor.reduced, index, Reduce(type, reduction, elements, 1, false).bits);
  }
  return flavor;
}

void Workload::Add(const Call& call) {
  const Flavor& flavor = FlavorOf(call.number);
  Entry& entry = entries_.emplace_back(Entry{call, &flavor, Placed(Op(call.kind))});
  if (call.kind != PLAIT_BARRIER) {
    entry.op.type = flavor.type;
    const uint64_t size = BytesOf(flavor.type);
    const uint64_t count = (call.bytes + size - 1) / size;
    const uint64_t first = call.number % kTapePeriod * 101;
    IsP2p(call.kind) ? AddP2p(entry, count, first) : AddCollective(entry, count, first);
  }
  entry.expected_end = expected_.size();
}

void Workload::AddP2p(Entry& entry, uint64_t count, uint64_t first) {
  const Call& call = entry.call;
  entry.op.count = count;
  entry.op.Peer(call.any_source ? PLAIT_ANY_SOURCE : call.peer).Tag(call.tag);
  if (count == 0) return;
  const uint64_t bytes = count * BytesOf(entry.op.type);
  if (call.kind == PLAIT_SEND) {
    std::byte* const input = inputs_.Take(bytes);
    CopyFromTape(entry.flavor->inputs[group_->rank()], first, count, inputs_.OnHost(input));
    entry.op.input = input;
    return;
  }
  std::byte* const output = outputs_.Take(bytes);
  expected_.push_back({outputs_.OnHost(output), count, &entry.flavor->inputs[call.peer], first});
  entry.op.output = output;
}

void Workload::AddCollective(Entry& entry, uint64_t count, uint64_t first) {
  const Call& call = entry.call;
  const plait_kind kind = call.kind;
  const int self = group_->rank();
  const uint64_t size = BytesOf(entry.op.type);
  const bool splits = HasInputBlocks(kind);
  const bool joins = HasOutputBlocks(kind);
  const auto count_of = [&, varies = HasVariableCounts(kind)](int sender, int receiver) {
    return count + (varies ? ((joins ? sender : 0) + (splits ? 2 * receiver : 0) + first) % 3 : 0);
  };
  const int input_blocks = splits ? group_->size() : 1;
  const int output_blocks = joins ? group_->size() : 1;
  for (int i = 0; i < input_blocks; ++i) entry.input_counts[i] = count_of(self, splits ? i : self);
  for (int i = 0; i < output_blocks; ++i) entry.output_counts[i] = count_of(joins ? i : self, self);
  const auto bytes_before = [&](const Counts& counts, int block) {
    return size * std::accumulate(counts.begin(), counts.begin() + block, uint64_t{0});
  };
  const uint64_t input_bytes = bytes_before(entry.input_counts, input_blocks);
  const uint64_t output_bytes = bytes_before(entry.output_counts, output_blocks);

  entry.call.in_place = call.in_place && HasInPlaceForm(kind);
  Arena& input_arena = call.in_place ? outputs_ : inputs_;
  std::byte* input = input_arena.Take(std::max(input_bytes, call.in_place ? output_bytes : 0));
  std::byte* output = call.in_place ? input : outputs_.Take(output_bytes);
  if (call.in_place && joins) input += bytes_before(entry.output_counts, self);
  if (call.in_place && splits) output += bytes_before(entry.input_counts, self);
  entry.op.Buffers(input, output, kind == PLAIT_ALLTOALLV ? 0 : count_of(self, self),
                   entry.op.type);
  if (Reduces(kind)) entry.op.reduction = entry.flavor->reduction;
  if (TakesRoot(kind)) entry.op.peer = call.peer;

  constexpr uint64_t kBlockStride = 37;
  for (int i = 0; i < input_blocks && (!RootSends(kind) || self == call.peer); ++i) {
    CopyFromTape(entry.flavor->inputs[self], first + kBlockStride * i, entry.input_counts[i],
                 input_arena.OnHost(input) + bytes_before(entry.input_counts, i));
  }
  for (int i = 0; i < output_blocks && (!RootReceives(kind) || self == call.peer); ++i) {
    expected_.push_back(
        {outputs_.OnHost(output) + bytes_before(entry.output_counts, i), entry.output_counts[i],
         Reduces(kind) ? &entry.flavor->reduced : &entry.flavor->inputs[joins ? i : call.peer],
         first + (splits ? kBlockStride * self : 0)});
  }
}

void Workload::Post(Posting posting, size_t count) {
  if (started_ == 0) {
    inputs_.Store();
    outputs_.Store();
  }
  const size_t end = started_ + std::min(count, entries_.size() - started_);
  std::vector<Op> batch;
  for (; started_ < end; ++started_) {
    Entry& entry = entries_[started_];
    if (const plait_kind kind = entry.op.kind; HasVariableCounts(kind)) {
      if (HasInputBlocks(kind)) entry.op.input_counts = entry.input_counts.data();
      if (HasOutputBlocks(kind)) entry.op.output_counts = entry.output_counts.data();
    }
    // A deep queue may outlast any timeout, so Finish times each call from the end of the one
    // before.
    if (posting != Posting::kBlocking) entry.op.timeout_ms = PLAIT_NO_TIMEOUT;
    rank_->NoteProgress();
    try {
      if (posting == Posting::kBlocking) entry.result = group_->Run(entry.op);
      if (posting == Posting::kOneByOne) requests_.emplace_back(started_, group_->Post(entry.op));
      if (posting == Posting::kBatch) batch.push_back(entry.op);
    } catch (const Error& error) {
      throw Error(error.status(), Name(entry) + ": " + error.what());
    }
  }
  if (batch.empty()) return;
  size_t index = end - batch.size();
  for (Request& request : group_->PostBatch(batch)) {
    requests_.emplace_back(index++, std::move(request));
  }
}

::testing::AssertionResult Workload::Finish(Posting posting) {
  if (started_ < entries_.size()) Post(posting);
  ::testing::AssertionResult result = ::testing::AssertionSuccess();
  const uint64_t timeout_ms = requests_.empty() ? 0 : rank_->config().timeout.count();
  // Waits for every request even after a failure, since the arenas must outlive the calls.
  for (auto& [index, request] : requests_) {
    Entry& entry = entries_[index];
    entry.result = {sizeof(plait_result)};
    const plait_status status = plait_request_wait_for(request.get(), timeout_ms, &entry.result);
    rank_->NoteProgress();
    if (status == PLAIT_OK || !result) continue;
    result =
        ::testing::AssertionFailure()
        << Name(entry) << ": "
        << (status == PLAIT_PENDING ? "it did not complete in " + std::to_string(timeout_ms) + " ms"
                                    : plait_error_message());
    group_->Abort("the test has failed");
    plait_request_wait(request.get(), nullptr);
  }
  outputs_.Fetch();
  for (size_t i = 0; i < entries_.size() && result; ++i) {
    result = Verify(entries_[i], i == 0 ? 0 : entries_[i - 1].expected_end);
  }
  requests_.clear();
  entries_.clear();
  expected_.clear();
  started_ = inputs_.used = outputs_.used = 0;
  return result;
}

std::string Workload::Name(const Entry& entry) const {
  const Call& call = entry.call;
  const Op& op = entry.op;
  std::ostringstream text;
  text << (IsP2p(call.kind) ? "message " : "call ") << call.number << " (";
  if (IsP2p(call.kind)) {
    text << op.count * BytesOf(op.type) << " bytes " << (call.kind == PLAIT_SEND ? "to " : "from ")
         << (call.any_source ? "any rank" : Named(call.peer)) << ", tag " << call.tag;
  } else if (call.kind == PLAIT_BARRIER) {
    text << "barrier";
  } else {
    text << Describe({.kind = call.kind,
                      .count = op.count != 0 ? op.count : entry.input_counts[0],
                      .type = op.type,
                      .reduction = op.reduction,
                      .root = op.peer,
                      .in_place = call.in_place});
  }
  return text.str() + ")";
}

::testing::AssertionResult Workload::Verify(const Entry& entry, size_t expected_begin) const {
  const plait_type type = entry.op.type;
  const uint64_t size = BytesOf(type);
  if (entry.op.kind == PLAIT_RECV &&
      (entry.result.source != entry.call.peer || entry.result.bytes != entry.op.count * size)) {
    return ::testing::AssertionFailure() << Name(entry) << " is reported as " << entry.result.bytes
                                         << " bytes from " << Named(entry.result.source);
  }
  uint64_t position = 0;
  for (size_t i = expected_begin; i < entry.expected_end; position += expected_[i++].count) {
    const auto& [start, count, tape, first] = expected_[i];
    const std::byte* const right = &(*tape)[first % kTapePeriod * size];
    for (uint64_t done = 0; done < count; done += kTapePeriod) {
      const std::byte* const found = start + done * size;
      const uint64_t bytes = std::min(kTapePeriod, count - done) * size;
      if (std::memcmp(found, right, bytes) == 0) continue;
      const uint64_t at = (std::mismatch(found, found + bytes, right).first - found) / size;
      const auto show = [&](const std::byte* elements) {
        Bits bits = 0;
        std::memcpy(&bits, elements + at * size, size);
        return Show(type, bits);
      };
      return ::testing::AssertionFailure()
             << "after " << Name(entry) << ", element " << position + done + at
             << " of the output is " << show(found) << " but should be " << show(right);
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace plait::conformance
