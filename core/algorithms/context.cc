#include "core/algorithms/context.h"

#include <utility>

#include "core/abi/guard.h"
#include "core/operation/fingerprint.h"

namespace plait::core {

namespace {

std::string DescribeOutcome(const plait_task& task, const plait_outcome& outcome, int rank) {
  const plait_fingerprint* const own =
      outcome.own_fingerprint != nullptr ? outcome.own_fingerprint : task.fingerprint;
  if (outcome.status == PLAIT_ERROR_MISMATCH && outcome.peer_fingerprint != nullptr &&
      own != nullptr) {
    return DescribeMismatch(rank, Unpack(*own), outcome.peer, Unpack(*outcome.peer_fingerprint));
  }
  const char* why = outcome.message != nullptr ? outcome.message : kStatuses[outcome.status].name;
  return outcome.status == PLAIT_ERROR_PEER_LOST
             ? Cat("rank ", rank, " lost ",
                   outcome.peer < 0 ? "a peer" : Cat("rank ", outcome.peer), ": ", why)
             : Cat("the backend failed on rank ", rank, ": ", why);
}

}  // namespace

Fault Fault::From(const plait_task& task, const plait_outcome& outcome, int rank) {
  return {outcome.status, outcome.peer,
          TryFormat([&] { return DescribeOutcome(task, outcome, rank); })};
}

Fault Fault::OfLength(const plait_task& task, const plait_outcome& outcome, int rank) {
  return {PLAIT_ERROR_MISMATCH, outcome.peer, TryFormat([&] {
            return Cat("ranks disagree: rank ", rank, " expected ", task.count, " bytes but rank ",
                       outcome.peer, " sent ", outcome.bytes, "; use check=on to see their calls");
          })};
}

Context::Among::Among(Context& context, std::span<const int> ranks)
    : context_(context), scope_(context) {
  context.among_ = ranks;
  context.rank_ = static_cast<int>(std::ranges::find(ranks, context.group_rank_) - ranks.begin());
  context.size_ = static_cast<int>(ranks.size());
}

Context::Among::~Among() {
  context_.among_ = {};
  context_.rank_ = context_.group_rank_;
  context_.size_ = context_.group_size_;
}

Context::Context(Carrier& carrier, int rank, int size, const Tuning& tuning,
                 std::optional<Topology> hosts)
    : carrier_(carrier),
      group_rank_(rank),
      group_size_(size),
      rank_(rank),
      size_(size),
      tuning_(tuning),
      hosts_(std::move(hosts)) {}

void Context::Send(int peer, ConstBytes data) {
  if (data.empty()) return;
  Add({.kind = PLAIT_SEND,
       .input = data.data(),
       .count = data.size(),
       .peer = GroupRank(peer),
       .scale = 1,
       .element_bytes = 1});
}

void Context::Recv(int peer, Bytes data) {
  if (data.empty()) return;
  Add({.kind = PLAIT_RECV,
       .output = data.data(),
       .count = data.size(),
       .peer = GroupRank(peer),
       .scale = 1,
       .element_bytes = 1});
}

Context::Slot& Context::Add(const plait_task& task) {
  if (free_.empty()) {
    free_.reserve(slots_.size() + 1);
    free_.push_back(&slots_.emplace_back());
  }
  Slot& slot = *free_.back();
  next_round_.push_back(&slot.view);
  free_.pop_back();
  slot.view = task;
  slot.view.struct_size = sizeof(plait_task);
  slot.view.channel = kCollectiveChannel;
  slot.For(*this);
  slot.counter = rounds_ % kMaxRounds;
  slot.held = true;
  return slot;
}

Context::Round Context::Post() {
  if (next_round_.empty()) return {};
  unfinished_[rounds_ % kMaxRounds] += static_cast<int>(next_round_.size());
  carrier_.Post(next_round_);
  next_round_.clear();
  return {this, rounds_++ % kMaxRounds};
}

Context::Round Context::PostNative(const plait_task& task) {
  Add(task);
  return Post();
}

Context::Round Context::PostLocal(const plait_task& task) {
  Slot& slot = Add(task);
  slot.view.channel = kLocalChannel;
  slot.counter = kLocalCounter;
  ++unfinished_[kLocalCounter];
  carrier_.Post(next_round_);
  next_round_.clear();
  return {this, kLocalCounter};
}

Context::Round Context::Until(std::function<bool()> condition) {
  condition_ = std::move(condition);
  return {this, kIdleCounter};
}

Bytes Context::Scratch(uint64_t bytes) {
  if (scratch_used_ == scratch_.size()) scratch_.emplace_back();
  std::vector<std::byte>& buffer = scratch_[scratch_used_++];
  if (buffer.size() < bytes) buffer = std::vector<std::byte>(bytes);
  return {buffer.data(), bytes};
}

void Context::OnComplete(Task& task, const plait_outcome& outcome) {
  auto& slot = static_cast<Slot&>(task);
  slot.held = false;
  free_.push_back(&slot);
  --unfinished_[slot.counter];
  if (fault_) return;
  if (outcome.status != PLAIT_OK) {
    plait_outcome translated = outcome;
    if (hosts_ && slot.counter == kLocalCounter && outcome.peer >= 0) {
      translated.peer = hosts_->members(hosts_->own())[outcome.peer];
    }
    fault_ = Fault::From(task.view, translated, group_rank_);
  } else if (task.view.kind == PLAIT_RECV && outcome.bytes != task.view.count) {
    fault_ = Fault::OfLength(task.view, outcome, group_rank_);
  }
}

void Context::Start(Routine routine) {
  routine_ = std::move(routine);
  suspended_ = routine_.handle();
}

bool Context::Step() {
  int steps = 0;
  for (; steps < 4 && can_step(); ++steps) {
    condition_ = nullptr;
    std::exchange(suspended_, nullptr).resume();
    if (!routine_.handle().done()) continue;
    try {
      routine_.await_resume();
    } catch (...) {
      const Error error = CurrentError();
      if (!fault_) fault_ = {error.status(), -1, TryFormat([&] { return error.what(); })};
      // It may have thrown halfway through building a round.
      for (const plait_task* view : std::exchange(next_round_, {})) {
        OnComplete(Task::Of(view), {});
      }
    }
  }
  return steps != 0;
}

void Context::Reset() {
  routine_ = {};
  suspended_ = nullptr;
  awaited_.reset();
  fault_.reset();
  condition_ = nullptr;
  unfinished_ = {};
  scratch_used_ = 0;
}

}  // namespace plait::core
