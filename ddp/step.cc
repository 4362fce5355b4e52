#include <algorithm>
#include <cassert>

#include "ddp/state.h"

namespace plait::ddp {
namespace {

// A parameter that a rank did not use would hold up the buckets behind it, so it goes last.
constexpr uint32_t kNeverReady = UINT32_MAX;

void RecordEndTime(Op& op, Clock::time_point& end) {
  op.callback_context = &end;
  op.callback = [](void* context, const plait_result* /*result*/) {
    *static_cast<Clock::time_point*>(context) = Clock::now();
  };
}

}  // namespace

void Reducer::State::PostHandshake(Turn turn, void* stream, uint64_t sizes) {
  has_posted_handshake = true;
  has_joined = turn == Turn::kEnd;
  handshake.Post({static_cast<uint64_t>(turn), static_cast<uint64_t>(uneven),
                  static_cast<uint64_t>(root), last_trained, sizes, identity, checksum, continues},
                 steps + 1, stream);
}

const Handshake::Outcome& Reducer::State::AwaitHandshake() {
  if (!outcome) outcome = handshake.Await();
  return *outcome;
}

void Reducer::State::Begin(void* stream) {
  if (!has_posted_handshake) PostHandshake(Turn::kFinish, stream);
  // With kDivideBySize the divisor is known, and the backward pass need not wait for the others.
  if (uneven != Uneven::kDivideBySize) AwaitHandshake();
  divisor = uneven == Uneven::kDivideByActive ? outcome->active : comm.size();
}

void Reducer::State::Ready(size_t parameter, void* stream) {
  if (num_ready == 0) {
    began = Clock::now();
  } else {
    memory.WaitStream(stream, last_stream);
  }
  last_stream = stream;
  gradients[parameter].position = ++num_ready;
  if (const std::optional<size_t> bucket = layout.slots[parameter].bucket) {
    assert(*bucket >= num_started && bucket_states[*bucket].pending != 0);
    --bucket_states[*bucket].pending;
  }
  while (num_started < bucket_states.size() && bucket_states[num_started].pending == 0)
    StartBucket(stream);
}

void Reducer::State::PostAverage(void* data, uint64_t count, plait_type type, BucketState* state,
                                 void* stream) {
  Op op = Op(PLAIT_ALLREDUCE).Buffers(data, data, count, type).Reduction(PLAIT_AVERAGE);
  const double scale = static_cast<double>(comm.size()) / divisor;
  if (divisor != comm.size()) op.scale = &scale;
  if (state != nullptr && comm.blocks()) RecordEndTime(op, state->end);
  comm.Post(op, stream);
}

void Reducer::State::StartBucket(void* stream) {
  if (num_started == 0) Begin(stream);
  const Bucket& bucket = layout.buckets[num_started];
  BucketState& state = bucket_states[num_started++];
  state.start = Clock::now();
  if (!hook) return PostAverage(bucket.data.get(), bucket.count, bucket.type, &state, stream);
  std::optional<Op> op = hook->Start(bucket, divisor, stream);
  if (!op) return;
  if (op->callback == nullptr && comm.blocks()) RecordEndTime(*op, state.end);
  comm.Post(*op, stream);
}

void Reducer::State::FinishBuckets(void* stream) {
  if (bucket_states.empty()) Begin(stream);
  if (!layout.buckets.empty() && !layout.buckets[0].data) {
    throw Error(PLAIT_ERROR_ABORTED, "an earlier failure has left the model without buckets");
  }
  while (num_started < bucket_states.size()) {
    for (const size_t number : layout.buckets[num_started].parameters) {
      if (gradients[number].position != 0) continue;
      memory.Zero(layout.slots[number].data.get(), BytesOf(parameters[number]), stream);
    }
    StartBucket(stream);
  }
  active = AwaitHandshake().active;
  comm.Follow(stream);
  if (!hook) return;
  for (const Bucket& bucket : layout.buckets) {
    hook->Finish(bucket, stream);
    BucketState& state = bucket_states[bucket.index];
    if (state.end < state.start && comm.blocks()) state.end = Clock::now();
  }
}

void Reducer::State::ExchangeReports() {
  for (size_t i = 0; i < gradients.size(); ++i) {
    const bool is_ready = gradients[i].position != 0 && !gradients[i].is_carried;
    const bool is_amended = gradients[i].amendment != nullptr;
    const uint32_t unused = has_joined ? 0 : kNeverReady;
    reports[i] = {is_ready || is_amended, is_amended,
                  is_ready && !is_amended ? gradients[i].position : unused};
  }
  if (reports.empty()) return;
  const std::span whole = std::as_writable_bytes(std::span(reports));
  comm.PostOnHost(
      Op(PLAIT_ALLREDUCE)
          .Buffers(whole.data(), whole.data(), whole.size() / sizeof(uint32_t), PLAIT_UINT32)
          .Reduction(PLAIT_MAX),
      whole);
  comm.AwaitAllOnHost();
}

// Every rank has the average so far, so averaging again adds just the average of the amendments.
void Reducer::State::AverageAmended(size_t parameter, void* stream) {
  const Parameter& described = parameters[parameter];
  std::shared_ptr<void>& data = layout.slots[parameter].data;
  const bool was_frozen = !data;
  if (was_frozen) data = memory.Allocate(BytesOf(described));
  if (was_frozen || (has_joined && divisor != comm.size())) {
    memory.Zero(data.get(), BytesOf(described), stream);
  }
  if (gradients[parameter].amendment) gradients[parameter].amendment();
  PostAverage(data.get(), described.count, described.type, nullptr, stream);
  comm.Follow(stream);
}

void Reducer::State::RecordTimings(Clock::time_point computed) {
  timings = {.compute = computed - began};
  Clock::time_point covered = began;
  for (const BucketState& state : bucket_states) {
    const Clock::time_point from = std::max(covered, state.start);
    covered = std::max(from, state.end);
    timings.communication += covered - from;
    timings.overlap += std::min(covered, computed) - std::min(from, computed);
  }
}

void Reducer::State::Finish(void* stream) {
  const Clock::time_point computed = Clock::now();
  if (num_ready == 0) {
    began = computed;
  } else {
    memory.WaitStream(stream, last_stream);
  }
  FinishBuckets(stream);
  RecordTimings(computed);
  ExchangeReports();
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (reports[i].amended != 0) AverageAmended(i, stream);
    if (reports[i].used != 0 && parameters[i].row != 0) {
      gathered[i].Run(comm, parameters[i], gradients[i].rows, stream);
    }
  }
  if (!has_joined) last_trained = steps + 1;
  is_averaged = true;
  if (comm.blocks()) comm.PostBarrier();
  comm.AwaitAllOnHost();
  Commit(stream);
}

void Reducer::State::Commit(void* stream) {
  assert(is_averaged);
  is_averaged = false;
  checksum = 0;
  const auto is_unfrozen = [](const Layout::Slot& slot) { return slot.data && !slot.bucket; };
  if (++steps == 1 || std::ranges::any_of(layout.slots, is_unfrozen)) RebuildBuckets(stream);
  if (layout.has_holes) MoveTo(layout.buckets, stream);
  Reset();
}

void Reducer::State::RebuildBuckets(void* stream) {
  std::vector<size_t> order;
  for (size_t i = parameters.size(); i-- > 0;) {
    if (layout.slots[i].data) order.push_back(i);
  }
  std::ranges::stable_sort(order, {}, [&](size_t i) { return reports[i].position; });
  std::vector<Bucket> plan = Layout::Plan(
      parameters, order, hook && hook->wants_pytorch_buckets() ? pytorch_rules : own_rules);
  if (std::ranges::equal(layout.buckets, plan, {}, &Bucket::parameters, &Bucket::parameters))
    return;
  MoveTo(std::move(plan), stream);
}

void Reducer::State::MoveTo(std::vector<Bucket> plan, void* stream) {
  std::vector<std::shared_ptr<void>> contents;
  for (const Layout::Slot& slot : layout.slots) contents.push_back(slot.data);
  // A device may have no room for the buckets twice, so their contents wait on the host.
  if (memory.provider() != nullptr) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (!contents[i]) continue;
      contents[i].reset(new std::byte[BytesOf(parameters[i])], std::default_delete<std::byte[]>());
      memory.Copy(contents[i].get(), layout.slots[i].data.get(), BytesOf(parameters[i]), stream);
    }
    for (Bucket& bucket : plan) bucket.data.reset();
    FreeBuckets(stream);
  }
  Layout fresh = Layout::Make(parameters, std::move(plan), memory);
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!fresh.slots[i].data) continue;
    memory.Copy(fresh.slots[i].data.get(), contents[i].get(), BytesOf(parameters[i]), stream);
  }
  memory.Synchronize(stream);
  SetLayout(std::move(fresh));
}

void Reducer::State::FreeBuckets(void* stream) {
  memory.Synchronize(stream);
  if (before_move) before_move();
  for (Bucket& bucket : layout.buckets) bucket.data.reset();
  for (Layout::Slot& slot : layout.slots) slot.data.reset();
}

void Reducer::State::SetLayout(Layout fresh) {
  layout = std::move(fresh);
  bucket_states.resize(layout.buckets.size());
  Reset();
}

void Reducer::State::Reset() {
  std::ranges::fill(gradients, GradientState{});
  for (const Bucket& bucket : layout.buckets)
    bucket_states[bucket.index] = {bucket.parameters.size()};
  num_ready = 0;
  num_started = 0;
  has_posted_handshake = false;
  has_joined = false;
  continues = false;
  outcome.reset();
}

}  // namespace plait::ddp
