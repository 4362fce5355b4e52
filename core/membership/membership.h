// One group on the control mesh. Each member talks to those at power-of-two distances around the
// ring of ranks, so it has O(log N) connections, and an event reaches everyone in O(log N) hops.
// Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/membership/event_log.h"
#include "core/membership/mesh.h"

namespace plait::core {

struct Deadline {
  static Deadline In(uint64_t ms) { return {After(ms), ms}; }

  Time at;
  uint64_t timeout_ms;
};

class Membership final : Mesh::Channel {
 public:
  // `members` gives each rank's number in the job. All members use the same `id`.
  Membership(std::shared_ptr<Mesh> mesh, uint64_t id, std::vector<int> members, int rank);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  uint64_t id() const { return id_; }
  const std::vector<int>& members() const { return members_; }
  const std::shared_ptr<Mesh>& mesh() const { return mesh_; }

  // This rank's progress, which its events report.
  void Called(int64_t sequence) { called_.store(sequence, std::memory_order_relaxed); }
  void Finished(int64_t sequence) { finished_.store(sequence, std::memory_order_relaxed); }
  // From one thread at a time.
  void CountSends(int change) {
    unfinished_sends_.store(unfinished_sends_.load(std::memory_order_relaxed) + change,
                            std::memory_order_relaxed);
  }

  // Tells every member, this one included.
  void Announce(Event::Kind kind, plait_status status, std::string reason, int index = 0);
  // A proposal or decision of a shrink.
  void AnnounceRanks(Event::Kind kind, int index, std::vector<int> ranks);
  // Says goodbye. `how` completes "rank 3 ...".
  void Leave(const char* how);
  // `listener` hears of each event, with the mesh locked.
  void Listen(std::function<void(Event::Kind)> listener);

  // Messages for one member, which arrive in order. Creating the group uses them first.
  void SendParcel(int rank, std::string_view parcel);
  std::optional<std::string> TakeParcel(int rank);
  // Likewise, for each parcel.
  void ListenForParcels(std::function<void()> listener);

  template <typename Function>
  auto Read(Function function) {
    const auto lock = mesh_->hub().Lock();
    return function(static_cast<const EventLog&>(log_));
  }
  // False if the deadline came first.
  bool Await(Time deadline, const std::function<bool(const EventLog&)>& done);

  // While it is set, creation also fails if a member has turned to shrinking `parent`.
  void SetParent(const Membership* parent) { parent_ = parent; }
  // For creating the group. These throw once it cannot be created, and say why.
  std::vector<std::string> Allgather(std::string blob, const Deadline& deadline);
  // Only `ranks` call it.
  std::vector<std::string> AllgatherAmong(std::span<const int> ranks, std::string blob,
                                          const Deadline& deadline);
  void CheckCreation(const Deadline& deadline);
  // Briefly, so that a death just after creation can be proven.
  void AwaitSentinels();

 private:
  enum class Message : uint8_t { kEvent, kFragment, kLastFragment };

  void OnMessage(int sender, std::string_view message) override;
  void OnLoss(int job_rank, Fate fate, const std::string& why) override;
  Time OnTick(Time now) override;

  Event Own(Event::Kind kind) const;
  void Spread(Event event, int heard_from = -1);
  void Befriend(int rank);
  void Send(int rank, Message type, std::string_view body);
  void SendFragments(int rank, std::string_view parcel);
  std::optional<Cause> CreationCause() const;
  void AwaitCreation(std::unique_lock<std::mutex>& lock, const Deadline& deadline,
                     const std::function<bool()>& done);

  std::shared_ptr<Mesh> mesh_;
  uint64_t id_;
  std::vector<int> members_;
  std::map<int, int> ranks_by_job_rank_;
  int rank_;
  const Membership* parent_ = nullptr;
  std::atomic<int64_t> called_ = 0;
  std::atomic<int64_t> finished_ = -1;
  std::atomic<int> unfinished_sends_ = 0;

  // Guarded by the mesh's lock.
  EventLog log_;
  std::set<int> neighbors_;
  std::set<int> new_neighbors_;  // Made to close the ring.
  Time repair_at_ = kNever;
  std::function<void(Event::Kind)> listener_;
  std::function<void()> parcel_listener_;
  std::map<int, std::string> fragments_;
  std::map<int, std::deque<std::string>> parcels_;
};

}  // namespace plait::core
