#include <algorithm>

#include "ddp/state.h"
#include "ddp/verify.h"

namespace plait::ddp {
namespace {

// A parameter that a rank did not use would hold up the buckets behind it, so it goes last.
constexpr uint32_t kNeverArrived = UINT32_MAX;

template <typename Flight>
void NoteEnd(Op& op, Flight& flight) {
  op.callback_context = &flight;
  op.callback = [](void* context, const plait_result* /*result*/) {
    static_cast<Flight*>(context)->end = std::chrono::steady_clock::now();
  };
}

}  // namespace

void Reducer::State::PostRollCall(Turn intent, uint64_t sizes) {
  has_called_roll = true;
  has_joined = intent == Turn::kEnd;
  roll_call.Post({static_cast<uint64_t>(intent), static_cast<uint64_t>(uneven),
                  static_cast<uint64_t>(root), last_trained, sizes, identity, checksum, continues},
                 steps + 1);
}

const RollCall::Outcome& Reducer::State::AwaitRollCall() {
  if (!outcome) outcome = roll_call.Await();
  return *outcome;
}

void Reducer::State::Begin() {
  if (!has_called_roll) PostRollCall(Turn::kFinish);
  // Otherwise nothing depends on the answers, and the backward pass need not wait for them.
  if (uneven != Uneven::kDivideBySize) AwaitRollCall();
  divisor = uneven == Uneven::kDivideByActive ? outcome->active : link.size();
}

void Reducer::State::Ready(size_t parameter, void* stream) {
  if (arrivals == 0) {
    began = Clock::now();
  } else {
    memory.Follow(stream, last_stream);
  }
  last_stream = stream;
  given[parameter].position = ++arrivals;
  if (const std::optional<size_t> bucket = layout.slots[parameter].bucket) {
    --flights[*bucket].missing;
  }
  while (started < flights.size() && flights[started].missing == 0) StartBucket(stream);
}

void Reducer::State::PostAverage(void* data, uint64_t count, plait_type type, Flight* flight,
                                 void* stream) {
  Op op = Op(PLAIT_ALLREDUCE).Buffers(data, data, count, type).Reduction(PLAIT_AVERAGE);
  const double scale = static_cast<double>(link.size()) / divisor;
  if (divisor != link.size()) op.scale = &scale;
  if (flight != nullptr) NoteEnd(op, *flight);
  link.Post(op, stream);
}

void Reducer::State::StartBucket(void* stream) {
  if (started == 0) Begin();
  const Bucket& bucket = layout.buckets[started];
  Flight& flight = flights[started++];
  flight.start = Clock::now();
  if (!hook) return PostAverage(bucket.data.get(), bucket.count, bucket.type, &flight, stream);
  std::optional<Op> op = hook->Start(bucket, divisor, stream);
  if (!op) return;
  if (op->callback == nullptr) NoteEnd(*op, flight);
  link.Post(*op, stream);
}

void Reducer::State::FinishBuckets(void* stream) {
  if (flights.empty()) Begin();
  while (started < flights.size()) {
    for (const size_t number : layout.buckets[started].parameters) {
      if (given[number].position != 0) continue;
      memory.Zero(layout.slots[number].data.get(), BytesOf(parameters[number]), stream);
    }
    StartBucket(stream);
  }
  active = AwaitRollCall().active;
  link.AwaitAll();
  if (!hook) return;
  for (const Bucket& bucket : layout.buckets) {
    hook->Finish(bucket, stream);
    Flight& flight = flights[bucket.index];
    if (flight.end < flight.start) flight.end = Clock::now();
  }
}

void Reducer::State::ExchangeReports() {
  for (size_t i = 0; i < given.size(); ++i) {
    const bool is_ready = given[i].position != 0 && !given[i].is_carried;
    const bool is_amended = given[i].amendment != nullptr;
    const uint32_t unused = has_joined ? 0 : kNeverArrived;
    reports[i] = {is_ready || is_amended, is_amended,
                  is_ready && !is_amended ? given[i].position : unused};
  }
  if (reports.empty()) return;
  const std::span whole = std::as_writable_bytes(std::span(reports));
  link.PostOnHost(
      Op(PLAIT_ALLREDUCE)
          .Buffers(whole.data(), whole.data(), whole.size() / sizeof(uint32_t), PLAIT_UINT32)
          .Reduction(PLAIT_MAX),
      whole);
  link.AwaitAll();
}

// Every rank has the average so far, so averaging again adds just the average of the amendments.
void Reducer::State::AverageAmended(size_t parameter, void* stream) {
  const Parameter& described = parameters[parameter];
  std::shared_ptr<void>& data = layout.slots[parameter].data;
  const bool thaws = !data;
  if (thaws) data = memory.Allocate(BytesOf(described));
  if (thaws || (has_joined && divisor != link.size())) {
    memory.Zero(data.get(), BytesOf(described), stream);
  }
  if (given[parameter].amendment) given[parameter].amendment();
  PostAverage(data.get(), described.count, described.type, nullptr, stream);
  link.AwaitAll();
}

void Reducer::State::Time(Clock::time_point computed) {
  timings = {.compute = computed - began};
  Clock::time_point covered = began;
  for (const Flight& flight : flights) {
    const Clock::time_point from = std::max(covered, flight.start);
    covered = std::max(from, flight.end);
    timings.communication += covered - from;
    timings.overlap += std::min(covered, computed) - std::min(from, computed);
  }
}

void Reducer::State::Finish(void* stream) {
  const Clock::time_point computed = Clock::now();
  if (arrivals == 0) {
    began = computed;
  } else {
    memory.Follow(stream, last_stream);
  }
  FinishBuckets(stream);
  Time(computed);
  ExchangeReports();
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (reports[i].amended != 0) AverageAmended(i, stream);
    if (reports[i].used != 0 && parameters[i].row != 0) {
      gathered[i].Run(link, parameters[i], given[i].rows, stream);
    }
  }
  if (!has_joined) last_trained = steps + 1;
  is_averaged = true;
  link.PostBarrier();
  link.AwaitAll();
  Commit(stream);
}

void Reducer::State::Commit(void* stream) {
  is_averaged = false;
  checksum = 0;
  const auto has_thawed = [](const Layout::Slot& slot) { return slot.data && !slot.bucket; };
  if (++steps == 1 || std::ranges::any_of(layout.slots, has_thawed)) Rearrange(stream);
  if (layout.has_holes) MoveTo(layout.buckets, stream);
  Reset();
}

void Reducer::State::Rearrange(void* stream) {
  std::vector<size_t> order;
  for (size_t i = parameters.size(); i-- > 0;) {
    if (layout.slots[i].data) order.push_back(i);
  }
  std::ranges::stable_sort(order, {}, [&](size_t i) { return reports[i].position; });
  std::vector<Bucket> plan = Layout::Plan(
      parameters, order, hook && hook->wants_pytorch_buckets() ? pytorch_rules : own_rules);
  if (!layout.Follows(plan)) MoveTo(std::move(plan), stream);
}

void Reducer::State::MoveTo(std::vector<Bucket> plan, void* stream) {
  Layout fresh = Layout::Make(parameters, std::move(plan), memory);
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!fresh.slots[i].data) continue;
    memory.Copy(fresh.slots[i].data.get(), layout.slots[i].data.get(), BytesOf(parameters[i]),
                stream);
  }
  memory.Finish(stream);
  Adopt(std::move(fresh));
}

void Reducer::State::Adopt(Layout fresh) {
  layout = std::move(fresh);
  flights.resize(layout.buckets.size());
  Reset();
}

void Reducer::State::Reset() {
  std::ranges::fill(given, Given{});
  for (const Bucket& bucket : layout.buckets) flights[bucket.index] = {bucket.parameters.size()};
  arrivals = 0;
  started = 0;
  has_called_roll = false;
  has_joined = false;
  continues = false;
  outcome.reset();
}

}  // namespace plait::ddp
