// What an algorithm sees: a list of ranks, numbered from 0, and an executor to run on. Teams nest,
// as MPI's communicators do, but making one costs no communication.
//
// An algorithm never assumes that a send is buffered, and posts matching rounds in the same order
// on every rank. So it also runs on a backend that has no tags and takes its batches one by one.
// It touches data only through the team and a Reducer, so it also runs on device memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <utility>

#include "core/executor/executor.h"
#include "core/executor/link_model.h"
#include "core/topology/topology.h"

namespace plait::core {

class MismatchCheck;

// How algorithms are chosen. All ranks of a group have the same.
struct Tuning {
  uint64_t small_bytes;
  uint64_t piece_bytes;  // A multiple of every element size.
  bool check;
  bool self_checking;
  uint64_t stage_bytes;
  bool fewest_rounds;  // For a device, where each round costs a kernel launch.
  bool tagged;
  LinkModel link{};  // The figures that are pinned. The ranks measure the others.
};

class Team {
 public:
  // The whole group. `topology` is null unless the backend has two levels.
  Team(Executor& executor, int rank, int size, const Tuning& tuning,
       const Topology* topology = nullptr)
      : executor_(executor),
        scratch_(executor),
        tuning_(tuning),
        topology_(topology),
        own_link_(tuning.link),
        rank_(rank),
        size_(size) {}
  // The whole group again, for one call, whose first rounds carry `check`.
  Team(Team& whole, MismatchCheck& check)
      : Team(whole.executor_, whole.rank_, whole.size_, whole.tuning_, whole.topology_) {
    link_ = whole.link_;
    check_ = &check;
  }
  // Some ranks of `parent`, this one among them. Host scratch that is taken meanwhile ends with it.
  Team(Team& parent, std::span<const int> ranks)
      : Team(parent.executor_,
             static_cast<int>(std::ranges::find(ranks, parent.rank_) - ranks.begin()),
             static_cast<int>(ranks.size()), parent.tuning_) {
    link_ = parent.link_;
    check_ = parent.check_;
    parent_ = &parent;
    ranks_ = ranks.data();
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  int group_size() const { return parent_ != nullptr ? parent_->group_size() : size_; }
  // The rank at a distance, of either sign, around the ring.
  int RankAt(int distance) const { return ((rank_ + distance) % size_ + size_) % size_; }
  const Tuning& tuning() const { return tuning_; }
  const Topology* topology() const { return topology_; }
  LinkModel& link() const { return *link_; }       // The group's.
  MismatchCheck* check() const { return check_; }  // May be null.
  Executor& executor() const { return executor_; }
  DeviceStream* stream() const { return executor_.stream(); }
  std::pmr::memory_resource* pool() { return executor_.pool(); }

  // These two add to the next round. An empty message is dropped, as it is on the other side.
  void Send(int peer, ConstBytes data) {
    if (!data.empty()) Add(PLAIT_SEND, peer, data.size()).input = data.data();
  }
  void Recv(int peer, Bytes data) {
    if (!data.empty()) Add(PLAIT_RECV, peer, data.size()).output = data.data();
  }
  // The same, for a message that may be shorter than `room`.
  void RecvAtMost(int peer, Bytes room) {
    plait_task& task = Add(PLAIT_RECV, peer, room.size());
    task.output = room.data();
    Executor::AllowAnyLength(task);
  }
  Executor::Round Post() { return executor_.Post(); }

  // Whether PostNative may have this collective.
  bool Supports(const plait_task& task) const {
    return parent_ == nullptr && topology_ == nullptr && executor_.transport().Supports(task);
  }
  Executor::Round PostNative(const plait_task& task) {
    executor_.Add(task).channel = kCollectiveChannel;
    return Post();
  }
  // Whether PostLocal may have this collective.
  bool SupportsLocally(const plait_task& task) const {
    if (topology_ == nullptr) return false;
    plait_task local = task;
    local.channel = kLocalChannel;
    return executor_.transport().Supports(local);
  }
  // Has shm run a collective among this host's ranks.
  Executor::Round PostLocal(const plait_task& task, std::function<void()> on_success = nullptr) {
    return executor_.PostLocal(task, topology_->members(topology_->own()), std::move(on_success));
  }

  void Copy(ConstBytes from, Bytes to) const {
    if (stream() != nullptr) return stream()->Copy(from, to);
    if (!from.empty() && from.data() != to.data()) std::memcpy(to.data(), from.data(), from.size());
  }
  // For data: on the device, if the team runs on one.
  Bytes Scratch(uint64_t bytes) {
    return stream() != nullptr ? stream()->Scratch(Device::Place::kDevice, bytes)
                               : executor_.HostScratch(bytes);
  }
  // For counts, ranks and the like: always on the host.
  template <typename T>
  std::span<T> HostArray(uint64_t count) {
    return {reinterpret_cast<T*>(executor_.HostScratch(count * sizeof(T)).data()), count};
  }

 private:
  int GroupRank(int rank) const {
    return parent_ != nullptr ? parent_->GroupRank(ranks_[rank]) : rank;
  }
  plait_task& Add(plait_kind kind, int peer, uint64_t bytes) {
    plait_task& task = executor_.Add({.kind = kind,
                                      .count = bytes,
                                      .peer = GroupRank(peer),
                                      .scale = 1,
                                      .channel = kCollectiveChannel,
                                      .element_bytes = 1});
    if (stream() != nullptr) stream()->SetTarget(task);
    return task;
  }

  Executor& executor_;
  Executor::ScratchScope scratch_;
  const Tuning& tuning_;
  const Topology* topology_;
  LinkModel own_link_;
  LinkModel* link_ = &own_link_;
  MismatchCheck* check_ = nullptr;
  const Team* parent_ = nullptr;
  const int* ranks_ = nullptr;  // In the parent's numbering.
  int rank_;
  int size_;
};

}  // namespace plait::core
