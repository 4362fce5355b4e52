#include "core/algorithms/simulation.h"

#include <cstring>
#include <list>
#include <map>
#include <unordered_map>

#include "core/algorithms/algorithms.h"
#include "core/operation/fingerprint.h"
#include "core/operation/validate.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

void Complete(const plait_task* task, uint64_t bytes) {
  Task::Of(task).owner->OnComplete(Task::Of(task), {.bytes = bytes});
}

// Tasks that wait for their other half, by sender and receiver.
class Wires {
 public:
  void Post(int rank, const plait_task* posted) {
    const bool sends = posted->kind == PLAIT_SEND;
    const uint64_t from = sends ? rank : posted->peer;
    const uint64_t to = sends ? posted->peer : rank;
    const auto wire = waiting_.try_emplace(from << 32 | to).first;
    std::list<const plait_task*>& waiting = wire->second;
    if (waiting.empty() || waiting.front()->kind == posted->kind) return waiting.push_back(posted);
    const plait_task* send = sends ? posted : waiting.front();
    const plait_task* receive = sends ? waiting.front() : posted;
    waiting.pop_front();
    if (waiting.empty()) waiting_.erase(wire);
    std::memcpy(receive->output, send->input, std::min(send->count, receive->count));
    const uint64_t bytes = send->count;
    Complete(send, bytes);
    Complete(receive, bytes);
  }

 private:
  std::unordered_map<uint64_t, std::list<const plait_task*>> waiting_;
};

// Stands in for shm, with the flat algorithms on wires of the host's own.
class LocalLevel final : Carrier {
 public:
  LocalLevel(Wires& wires, const Topology& hosts, const Tuning& tuning)
      : wires_(wires), context_(*this, hosts.local_rank(), hosts.local_size(), tuning) {}

  void Start(const plait_task* task) {
    if (task_ != nullptr) Fail(PLAIT_ERROR_INVALID, "two local collectives are under way");
    task_ = task;
    context_.Start(RunFlat(context_, *task));
  }

  bool Step() {
    if (task_ == nullptr) return false;
    const bool moved = context_.Step();
    if (!context_.done()) return moved;
    context_.Reset();
    Complete(std::exchange(task_, nullptr), 0);
    return true;
  }

 private:
  bool Supports(const plait_task& /*task*/) override { return false; }
  void Post(std::span<const plait_task* const> tasks) override {
    for (const plait_task* task : tasks) wires_.Post(context_.rank(), task);
  }

  Wires& wires_;
  Context context_;
  const plait_task* task_ = nullptr;
};

struct World {
  std::span<const int> hosts;
  Wires network{};
  std::map<int, Wires> local_wires{};
  std::map<int, uint64_t> bytes_into_host{};
};

class SimulatedRank final : Carrier {
 public:
  SimulatedRank(World& world, int rank, int size, const plait_op& op, const Tuning& tuning)
      : world_(world),
        rank_(rank),
        context_(*this, rank, size, tuning,
                 world.hosts.empty() ? std::nullopt : std::optional(Topology(world.hosts, rank))) {
    if (const Topology* hosts = context_.hosts()) {
      local_.emplace(world.local_wires[hosts->own()], *hosts, tuning);
    }
    Validate(op, {rank, size, 0}, task_, layout_);
    fingerprint_ = Fingerprint(task_, 1);
    task_.fingerprint = &fingerprint_;
    context_.Start(RunCollective(context_, task_));
  }

  bool Step() {
    const bool moved = context_.Step();
    return (local_ && local_->Step()) || moved;
  }

  void CheckDone() const {
    if (const std::optional<Fault>& fault = context_.fault()) Fail(fault->status, fault->message);
    if (context_.done() && !context_.holds_any()) return;
    Fail(PLAIT_ERROR_TIMEOUT, "rank ", rank_, " is stuck in ", Describe(Unpack(fingerprint_)));
  }

  Cost cost;

 private:
  bool Supports(const plait_task& /*task*/) override { return false; }

  void Post(std::span<const plait_task* const> tasks) override {
    if (local_ && tasks.front()->channel == kLocalChannel) return local_->Start(tasks.front());
    ++cost.rounds;
    for (const plait_task* task : tasks) {
      if (task->kind == PLAIT_SEND) cost.bytes_sent += task->count;
      if (task->kind == PLAIT_RECV && local_ && world_.hosts[task->peer] != world_.hosts[rank_]) {
        world_.bytes_into_host[world_.hosts[rank_]] += task->count;
      }
      world_.network.Post(rank_, task);
    }
  }

  World& world_;
  int rank_;
  plait_task task_{};
  plait_fingerprint fingerprint_{};
  std::vector<uint64_t> layout_;
  Context context_;
  std::optional<LocalLevel> local_;
};

}  // namespace

Cost Simulate(std::span<const plait_op> ops, const Tuning& tuning, std::span<const int> hosts) {
  World world{hosts};
  std::deque<SimulatedRank> ranks;
  const int size = static_cast<int>(ops.size());
  for (int rank = 0; rank < size; ++rank) ranks.emplace_back(world, rank, size, ops[rank], tuning);
  for (bool moved = true; std::exchange(moved, false);) {
    for (SimulatedRank& rank : ranks) moved |= rank.Step();
  }
  Cost most;
  for (const SimulatedRank& rank : ranks) {
    rank.CheckDone();
    most.rounds = std::max(most.rounds, rank.cost.rounds);
    most.bytes_sent = std::max(most.bytes_sent, rank.cost.bytes_sent);
  }
  for (const auto& [host, bytes] : world.bytes_into_host) {
    most.bytes_into_host = std::max(most.bytes_into_host, bytes);
  }
  return most;
}

}  // namespace plait::core
