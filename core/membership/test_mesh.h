// A job within one process: meshes whose messages wait in memory until the test delivers them.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/membership/membership.h"

namespace plait::core {

class TestJob {
 public:
  explicit TestJob(int size) {
    std::vector<int> all(size);
    std::iota(all.begin(), all.end(), 0);
    for (const int rank : all) meshes_.push_back(std::make_shared<TestMesh>(*this, rank));
    for (int rank = 0; rank < size; ++rank) {
      world.push_back(std::make_shared<Membership>(mesh(rank), kWorldId, all));
    }
  }
  // The memberships' goodbyes need the queue.
  ~TestJob() { world.clear(); }

  std::shared_ptr<Mesh> mesh(int rank) const { return meshes_[rank]; }

  // Until no message is left. Returns how many there were.
  int Deliver() {
    for (int count = 0;; ++count) {
      MutexLock lock(mutex_);
      if (queue_.empty()) return count;
      const Packet packet = std::move(queue_.front());
      queue_.pop_front();
      const bool dropped = silent_.contains(packet.from) || silent_.contains(packet.to);
      lock.unlock();
      if (!dropped) meshes_[packet.to]->Receive(packet);
    }
  }
  // Runs every timer that is due within `elapsed`.
  void Tick(Clock::duration elapsed) {
    for (const auto& mesh : meshes_) mesh->Tick(Clock::now() + elapsed);
    Deliver();
  }
  // The rank neither sends nor receives any more, and nobody is told.
  void Silence(int rank) {
    const MutexLock lock(mutex_);
    silent_.insert(rank);
  }
  void MendAll() {
    const MutexLock lock(mutex_);
    silent_.clear();
  }
  // The mesh of `observer` finds that `rank` is dead or unreachable.
  void Lose(int rank, int observer, PeerState state = PeerState::kDead) {
    Silence(rank);
    meshes_[observer]->Lose(rank, state);
  }

  // Runs a blocking call for each of `ranks` on a thread, and delivers until all have returned.
  // Gives what each returned, or the message that it threw.
  std::vector<std::string> Run(const std::vector<int>& ranks,
                               const std::function<std::string(int)>& call) {
    std::vector<std::future<std::string>> running;
    for (const int rank : ranks) running.push_back(std::async(std::launch::async, call, rank));
    std::vector<std::string> results;
    for (std::future<std::string>& each : running) {
      while (each.wait_for(100us) != std::future_status::ready) Deliver();
      try {
        results.push_back(each.get());
      } catch (const Error& error) {
        results.emplace_back(error.what());
      }
    }
    Deliver();
    return results;
  }

  static constexpr uint64_t kWorldId = 1;
  std::vector<std::shared_ptr<Membership>> world;

 private:
  struct Packet {
    int from;
    int to;
    uint64_t group;
    std::string message;
  };

  class TestMesh final : public Mesh {
   public:
    TestMesh(TestJob& job, int rank) : job_(job) { rank_ = rank; }

    void Receive(const Packet& packet) {
      const MutexLock lock(mutex);
      Deliver(packet.from, packet.group, packet.message);
      changed.notify_all();
    }
    void Tick(Time now) {
      const MutexLock lock(mutex);
      TickChannels(now);
    }
    void Lose(int rank, PeerState state) {
      const MutexLock lock(mutex);
      ReportLoss(rank, state, "the test says");
    }

    void Send(int rank, uint64_t group, std::string_view message) override {
      const MutexLock lock(job_.mutex_);
      job_.queue_.push_back({rank_, rank, group, std::string(message)});
    }
    void Watch(int /*rank*/) override {}
    void Flush(MutexLock& /*lock*/) override {}
    bool IsConnected(int /*rank*/) const override { return false; }
    bool HasAnswered(int /*rank*/) const override { return false; }
    bool CanProveDeath(int /*rank*/) const override { return true; }
    void HideExitFrom(int /*rank*/) override {}

   private:
    TestJob& job_;
  };

  std::vector<std::shared_ptr<TestMesh>> meshes_;
  Mutex mutex_;
  std::deque<Packet> queue_ PLAIT_GUARDED_BY(mutex_);
  std::set<int> silent_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::core
