#include "core/algorithms/simulation.h"

#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <unordered_map>

#include "core/algorithms/algorithms.h"
#include "core/device/test_device.h"
#include "core/operation/fingerprint.h"
#include "core/operation/validate.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

void Complete(const plait_task* task, uint64_t bytes) { Task::Of(task).Complete({.bytes = bytes}); }

// Tasks that wait for their other half, by sender, receiver and tag.
class Wires {
 public:
  explicit Wires(bool tagged = false) : tagged_(tagged) {}

  void Post(int rank, const plait_task* posted) {
    const bool sends = posted->kind == PLAIT_SEND;
    const uint64_t from = sends ? rank : posted->peer;
    const uint64_t to = sends ? posted->peer : rank;
    const auto wire =
        waiting_.try_emplace(from << 40 | to << 16 | (tagged_ ? posted->tag : 0)).first;
    std::list<const plait_task*>& waiting = wire->second;
    if (waiting.empty() || waiting.front()->kind == posted->kind) return waiting.push_back(posted);
    const plait_task* send = sends ? posted : waiting.front();
    const plait_task* receive = sends ? waiting.front() : posted;
    waiting.pop_front();
    if (waiting.empty()) waiting_.erase(wire);
    if (!tagged_ && send->count != receive->count) {
      Fail(PLAIT_ERROR_INVALID, "a plugin without tags got unequal lengths");
    }
    std::memcpy(TestDevice::ToHost(receive->output), TestDevice::ToHost(send->input),
                std::min(send->count, receive->count));
    const uint64_t bytes = send->count;
    Complete(send, bytes);
    Complete(receive, bytes);
  }

 private:
  bool tagged_;
  std::unordered_map<uint64_t, std::list<const plait_task*>> waiting_;
};

// Stands in for shm, with the direct algorithms on wires of the host's own. Like shm, those reduce
// the ranks in order.
class LocalLevel final : Transport {
 public:
  LocalLevel(Wires& wires, const Topology& hosts)
      : wires_(wires),
        executor_(hosts.local_rank()),
        team_(executor_, hosts.local_rank(), hosts.local_size(), kDirect) {}

  void Start(const plait_task* task) {
    if (task_ != nullptr) Fail(PLAIT_ERROR_INVALID, "two local collectives are under way");
    task_ = task;
    executor_.Start(*this, RunFlat(team_, *task));
  }

  bool Step() {
    if (task_ == nullptr) return false;
    const bool moved = executor_.Step();
    if (!executor_.done()) return moved;
    executor_.Reset();
    Complete(std::exchange(task_, nullptr), 0);
    return true;
  }

 private:
  void Post(std::span<const plait_task* const> tasks) override {
    for (const plait_task* task : tasks) wires_.Post(team_.rank(), task);
  }

  static constexpr Tuning kDirect{
      .piece_bytes = 1 << 30, .stage_bytes = 1 << 20, .fewest_rounds = true};

  Wires& wires_;
  Executor executor_;
  Team team_;
  const plait_task* task_ = nullptr;
};

struct World {
  std::span<const int> hosts;
  bool on_device;
  Wires network;
  std::map<int, Wires> local_wires{};
  std::map<int, uint64_t> bytes_into_host{};
};

class SimulatedRank final : Transport {
 public:
  SimulatedRank(World& world, int rank, int size, const plait_op& op, const Tuning& tuning)
      : world_(world),
        rank_(rank),
        hosts_(world.hosts.empty() ? std::nullopt : std::optional(Topology(world.hosts, rank))),
        executor_(rank,
                  world.on_device ? &stream_.emplace(TestDevice::Get(), task_, false) : nullptr),
        team_(executor_, rank, size, tuning, hosts_ ? &*hosts_ : nullptr) {
    if (hosts_) local_.emplace(world.local_wires[hosts_->own()], *hosts_);
    Validate(op, {rank, size, 0}, task_, layout_);
    fingerprint_ = Fingerprint(task_, 1);
    task_.fingerprint = &fingerprint_;
    if (world.on_device) {
      task_.input = TestDevice::ToDevice(task_.input);
      task_.output = TestDevice::ToDevice(task_.output);
    }
    // The mismatch check always runs on the host.
    executor_.Start(*this,
                    world.on_device ? RunUnchecked(team_, task_) : RunCollective(team_, task_));
  }

  bool Step() {
    const bool moved = executor_.Step();
    return (local_ && local_->Step()) || moved;
  }

  void CheckDone() {
    if (const std::optional<Fault>& fault = executor_.fault()) Fail(fault->status, fault->message);
    if (executor_.done() && !executor_.holds_tasks()) return;
    Fail(PLAIT_ERROR_TIMEOUT, "rank ", rank_, " is stuck in ", Describe(Unpack(fingerprint_)));
  }

  std::string Outcome() {
    if (const std::optional<Fault>& fault = executor_.fault()) return fault->message;
    return executor_.done() ? "success" : "stuck";
  }
  uint64_t scratch_bytes() const { return executor_.host_scratch_bytes(); }

  Cost cost;

 private:
  // shm may lack a kind. Here that is one which no two-level algorithm has as a step.
  bool Supports(const plait_task& task) const override {
    return task.channel == kLocalChannel && task.kind != PLAIT_ALLTOALL;
  }

  void Post(std::span<const plait_task* const> tasks) override {
    if (local_ && tasks.front()->channel == kLocalChannel) {
      if (!Supports(*tasks.front())) Fail(PLAIT_ERROR_UNSUPPORTED, "shm got a kind that it lacks");
      return local_->Start(tasks.front());
    }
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
  std::optional<Topology> hosts_;
  std::optional<DeviceStream> stream_;
  Executor executor_;
  Team team_;
  std::optional<LocalLevel> local_;
};

std::deque<SimulatedRank> RunUntilIdle(World& world, std::span<const plait_op> ops,
                                       const Tuning& tuning) {
  std::deque<SimulatedRank> ranks;
  const int size = static_cast<int>(ops.size());
  for (int rank = 0; rank < size; ++rank) ranks.emplace_back(world, rank, size, ops[rank], tuning);
  for (bool moved = true; std::exchange(moved, false);) {
    for (SimulatedRank& rank : ranks) moved |= rank.Step();
  }
  return ranks;
}

Cost Run(World world, std::span<const plait_op> ops, const Tuning& tuning) {
  Cost most;
  for (SimulatedRank& rank : RunUntilIdle(world, ops, tuning)) {
    rank.CheckDone();
    most.scratch_bytes = std::max(most.scratch_bytes, rank.scratch_bytes());
    most.rounds = std::max(most.rounds, rank.cost.rounds);
    most.bytes_sent = std::max(most.bytes_sent, rank.cost.bytes_sent);
  }
  for (const auto& [host, bytes] : world.bytes_into_host) {
    most.bytes_into_host = std::max(most.bytes_into_host, bytes);
  }
  return most;
}

}  // namespace

Cost Simulate(std::span<const plait_op> ops, const Tuning& tuning, std::span<const int> hosts) {
  return Run({hosts, false, Wires(tuning.tagged)}, ops, tuning);
}

std::vector<std::string> SimulateOutcomes(std::span<const plait_op> ops, const Tuning& tuning,
                                          std::span<const int> hosts) {
  World world{hosts, false, Wires(tuning.tagged)};
  std::vector<std::string> outcomes;
  for (SimulatedRank& rank : RunUntilIdle(world, ops, tuning)) outcomes.push_back(rank.Outcome());
  return outcomes;
}

Cost SimulateOnDevice(std::span<const plait_op> ops, const Tuning& tuning) {
  return Run({{}, true, Wires()}, ops, tuning);
}

}  // namespace plait::core
