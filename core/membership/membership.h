// Who is in a group during one epoch, and what has happened to them. An epoch's members are fixed:
// to change them is to begin the next epoch, which starts with an empty log. Thread-safe.
//
// Each member's neighbors are those at power-of-two distances around the ring of ranks, so it has
// O(log N) connections, and an event reaches everyone in O(log N) hops.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/membership/call_votes.h"
#include "core/membership/event_log.h"
#include "core/membership/mailbox.h"
#include "core/membership/mesh.h"
#include "plait/mutex.hpp"

namespace plait::core {

// What rank 0 of a listening group tells the members. Unlike an event, it replaces the one before.
struct Notice {
  uint64_t version = 0;
  int waiting = 0;       // Processes that are ready to be admitted.
  std::string record{};  // By which they find rank 0.
};

class Membership final : Mesh::Channel {
 public:
  // `members` gives each rank's number in the job, and includes this process. All members pass the
  // same `id`, which no other membership on the mesh has. Its lowest bit is set here, so it is
  // never 0.
  Membership(std::shared_ptr<Mesh> mesh, uint64_t id, std::vector<int> members, int epoch = 0);
  ~Membership();

  // Begins the next epoch on this mesh.
  std::shared_ptr<Membership> NextEpoch(uint64_t id, std::vector<int> members) const {
    return std::make_shared<Membership>(mesh_, id, std::move(members), epoch_ + 1);
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  uint64_t id() const { return id_; }
  int epoch() const { return epoch_; }
  const std::vector<int>& members() const { return members_; }
  std::vector<int> JobRanks(std::span<const int> ranks) const {
    std::vector<int> job_ranks;
    for (const int rank : ranks) job_ranks.push_back(members_[rank]);
    return job_ranks;
  }
  // The rank in this group of a rank of the job, or -1.
  int RankOf(int job_rank) const;
  // The same for a rank of `other`, which may be on another mesh.
  int Translate(const Membership& other, int rank) const;
  const std::shared_ptr<Mesh>& mesh() const { return mesh_; }
  uint64_t IdentityOf(int rank) const { return mesh_->job().identities[members_[rank]]; }

  // This rank's progress, which its events report.
  void Called(int64_t sequence) { called_.store(sequence, std::memory_order_relaxed); }
  void Finished(int64_t sequence) { finished_.store(sequence, std::memory_order_relaxed); }
  // Adds to the number of unfinished sends. From one thread at a time.
  void CountSends(int change) {
    unfinished_sends_.store(unfinished_sends_.load(std::memory_order_relaxed) + change,
                            std::memory_order_relaxed);
  }

  // Tells every member, this one included, of an event about this rank.
  void Announce(Event::Kind kind, plait_status status, std::string reason, int index = 0);
  // Announces a proposal or decision of a shrink.
  void AnnounceRanks(Event::Kind kind, int index, std::vector<int> ranks);
  // Answers the aborts, past and future, of up to this scope. At first it answers all.
  void AllowAborts(AbortScope scope);
  // Notes this rank's next call. Returns null if it may be launched at once, or else a thread-safe
  // test of whether its vote has been won.
  std::function<bool()> AddCall(CallSeries series, uint64_t signature, bool predicted);
  // Says goodbye. `how` completes "rank 3 ...".
  void Leave(const char* how);
  // `listener` hears of each event, past and future, with the mesh locked.
  void Listen(std::function<void(Event::Kind)> listener);

  void AnnounceNotice(int waiting, std::string record);
  Notice LastNotice() const {
    const MutexLock lock(mutex());
    return notice_;
  }
  // Calls `listener` once, with the mesh locked, as soon as there is a notice. Null cancels that.
  void OnFirstNotice(std::function<void(const Notice&)> listener);
  // The notice's count, once it is above 0, a rank is lost, the group has failed, or time is up.
  int AwaitWaiting(Time deadline);
  // A group that has grown stands once an earlier member says so. The wait throws if none does.
  void AnnounceAdmission();
  void AwaitAdmission(Time deadline);

  template <typename Function>
  auto Read(Function function) {
    const MutexLock lock(mutex());
    return function(log());
  }
  // Waits until `done` holds. False if the deadline came first.
  bool Await(Time deadline, const std::function<bool(const EventLog&)>& done);
  // Waits, briefly, until the death of any neighbor could be proven.
  void AwaitSentinels();

  Mutex& mutex() const PLAIT_THREAD_SAFETY(lock_returned(mesh_->mutex)) { return mesh_->mutex; }
  const EventLog& log() const PLAIT_REQUIRES(mutex()) { return log_; }
  Mailbox& mailbox() PLAIT_REQUIRES(mutex()) { return mailbox_; }

 private:
  void OnMessage(int sender, std::string_view message) override PLAIT_REQUIRES(mutex());
  void OnLoss(int job_rank, PeerState state, const std::string& why) override
      PLAIT_REQUIRES(mutex());
  Time OnTick(Time now) override PLAIT_REQUIRES(mutex());

  Event OwnEvent(Event::Kind kind) const;
  // Logs a new event, and forwards it to the neighbors.
  void Publish(Event event, int heard_from = -1) PLAIT_REQUIRES(mutex());
  void Spread(Notice notice, int heard_from = -1) PLAIT_REQUIRES(mutex());
  CallVotes& VotesOn(CallSeries series) PLAIT_REQUIRES(mutex());
  void AnswerAbort(int scope) PLAIT_REQUIRES(mutex());
  void AddNeighbor(int rank) PLAIT_REQUIRES(mutex());
  void Send(int rank, GroupFrame type, std::string_view body) PLAIT_REQUIRES(mutex());

  const std::shared_ptr<Mesh> mesh_;
  const uint64_t id_;
  const int epoch_;
  const std::vector<int> members_;
  std::map<int, int> ranks_by_job_rank_;
  int rank_;
  std::atomic<int64_t> called_ = 0;
  std::atomic<int64_t> finished_ = -1;
  std::atomic<int> unfinished_sends_ = 0;

  EventLog log_ PLAIT_GUARDED_BY(mutex());
  Notice notice_ PLAIT_GUARDED_BY(mutex());
  std::function<void(const Notice&)> on_first_notice_ PLAIT_GUARDED_BY(mutex());
  Mailbox mailbox_ PLAIT_GUARDED_BY(mutex());
  std::map<CallSeries, CallVotes> votes_ PLAIT_GUARDED_BY(mutex());
  AbortScope allowed_aborts_ PLAIT_GUARDED_BY(mutex()) = AbortScope::kReplays;
  std::set<int> neighbors_ PLAIT_GUARDED_BY(mutex());
  std::set<int> repair_neighbors_ PLAIT_GUARDED_BY(mutex());  // Those that OnTick added.
  Time repair_at_ PLAIT_GUARDED_BY(mutex()) = kNever;
  std::function<void(Event::Kind)> listener_ PLAIT_GUARDED_BY(mutex());
};

enum class Quorum : uint8_t {
  kMajority,
  // For a group that merges: half may go into the other group, since the rest can then only follow.
  // Otherwise one stopped rank of two would leave the other group short of its own majority.
  kHalfIfReady,
};

// Returns the same ranks, in ascending order, to every caller that is among them, and throws on any
// other. Waits up to `timeout_ms` for a member that is neither heard from nor known to be gone.
std::vector<int> AgreeOnSurvivors(Membership& membership, uint64_t timeout_ms,
                                  Quorum quorum = Quorum::kMajority);

}  // namespace plait::core
