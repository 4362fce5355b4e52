// A group: its members, its backend, and the ways to make one.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/engine/engine.h"
#include "core/group/group_config.h"
#include "core/growth/listener.h"
#include "core/membership/bootstrap.h"
#include "core/membership/socket_mesh.h"
#include "core/operation/fingerprint.h"
#include "core/store/store.h"
#include "plait/mutex.hpp"

namespace plait::core {

// Puts `prefix` before the message of any Error that `function` throws.
template <typename Function>
auto WithPrefix(const std::string& prefix, Function function) {
  try {
    return function();
  } catch (const Error& error) {
    Fail(error.status(), prefix, error.what());
  }
}

class Group {
 public:
  // `store` is the one that `given` names, if any.
  static std::unique_ptr<Group> Create(const plait_group_config& given,
                                       std::shared_ptr<Store> store);
  Group(GroupConfig config, std::shared_ptr<Membership> membership, const Deadline& deadline,
        const Membership* parent = nullptr);
  ~Group();

  std::unique_ptr<Group> Subgroup(std::span<const int32_t> ranks, const plait_group_config& given);
  // Null for no color.
  std::unique_ptr<Group> Split(int32_t color, int32_t key, const plait_group_config& given);

  // succession.cc
  void Abort(const Cause& cause);
  std::unique_ptr<Group> Shrink(const plait_group_config& given);
  // admission.cc
  void Listen(const plait_group_config& given, std::shared_ptr<Store> store);
  int Waiting(uint64_t patience_ms) const;
  // Null if nobody waits.
  std::unique_ptr<Group> Admit(uint64_t timeout_ms);
  // joining.cc
  static std::unique_ptr<Group> Join(const plait_group_config& given, std::shared_ptr<Store> store);
  std::unique_ptr<Group> Merge(const plait_group_config& given, std::shared_ptr<Store> store);

  std::vector<int> LostRanks() const;
  // PLAIT_KEY_BYTES long.
  std::string Key() const;
  int Translate(int rank, const Group& to) const;

  int rank() const { return membership_->rank(); }
  int size() const { return membership_->size(); }
  int DeviceOf(const plait_memory_provider* provider) const {
    const int bound = engine_->bound_device();
    return (bound >= 0 ? DeviceChoice{bound} : config_.device).Resolve(provider);
  }
  const Backend& backend() const { return engine_->backend(); }
  const std::shared_ptr<Engine>& engine() const { return engine_; }

 private:
  friend class Applicant;

  // Runs a collective of the core's own, and returns its number.
  uint64_t RunOwn(Form form, plait_op op);
  // An id on which a child's members agree without talking, and which is new each time.
  uint64_t NextChildId(uint64_t seed, std::span<const int32_t> ranks);
  std::unique_ptr<Group> MakeSubgroup(GroupConfig config, std::span<const int32_t> ranks,
                                      uint64_t id) const;

  // succession.cc
  // While one exists, this group's abort also fails `membership`, which is being set up.
  class Interruptible {
   public:
    // `group` may be null. `status` is what the members of `membership` are told.
    Interruptible(Group* group, Membership& membership, plait_status status);
    Interruptible(const Interruptible&) = delete;
    Interruptible& operator=(const Interruptible&) = delete;
    ~Interruptible();

   private:
    Group* group_;
  };
  void ThrowIfAborted() PLAIT_EXCLUDES(mutex_);
  void CheckNotSucceeded() const;
  // `parent` is null for a process that joins by itself.
  static std::unique_ptr<Group> FromOffer(GroupConfig config, const Offer& offer,
                                          const std::shared_ptr<SocketMesh>& mesh,
                                          const JoinPoint& point, Group* parent);
  // Keeps `trial`, and tells the members that this rank could go on in it.
  void Propose(std::unique_ptr<Group> trial) PLAIT_REQUIRES(succession_mutex_);
  // Stops listening, and agrees with the other members.
  std::vector<int> Survivors(uint64_t timeout_ms, Quorum quorum = Quorum::kMajority)
      PLAIT_REQUIRES(succession_mutex_);
  // The trial group, if all of `survivors` have it. Otherwise it ends, and the result is null.
  std::unique_ptr<Group> ConcludeTrial(const std::vector<int>& survivors)
      PLAIT_REQUIRES(succession_mutex_);
  // `survivors` are ranks of `unfinished_`, if there is one.
  std::unique_ptr<Group> GroupOfSurvivors(const GroupConfig& config, std::vector<int> survivors)
      PLAIT_REQUIRES(succession_mutex_);

  // admission.cc
  // Null if no newcomer answers. Only rank 0 has a `server`.
  std::unique_ptr<Group> SetUpWithNewcomers(AdmissionServer* server, uint64_t sequence,
                                            uint64_t timeout_ms);
  void OpenListener(const JoinPoint& point, bool checked) PLAIT_REQUIRES(mutex_);
  void KeepListening(std::optional<JoinPoint> point);
  void StopListening();
  std::optional<JoinPoint> point();

  GroupConfig config_;
  std::shared_ptr<Membership> membership_;
  std::shared_ptr<Engine> engine_;
  std::vector<MemberNumber> numbers_;  // Of each rank.
  // Held throughout a shrink, an admission or a merge, so that only one of them makes a successor.
  Mutex succession_mutex_;
  std::unique_ptr<Group> trial_ PLAIT_GUARDED_BY(succession_mutex_);
  // The survivors' group that this rank entered, but could not finish building.
  std::shared_ptr<Membership> unfinished_ PLAIT_GUARDED_BY(succession_mutex_);
  uint64_t times_shrunk_ PLAIT_GUARDED_BY(succession_mutex_) = 0;
  bool has_successor_ PLAIT_GUARDED_BY(succession_mutex_) = false;  // From admit or merge.
  Mutex mutex_;
  std::optional<Cause> abort_ PLAIT_GUARDED_BY(mutex_);
  std::function<void(const Cause&)> interrupt_ PLAIT_GUARDED_BY(mutex_);
  std::optional<JoinPoint> point_ PLAIT_GUARDED_BY(mutex_);
  std::shared_ptr<Listener> listener_ PLAIT_GUARDED_BY(mutex_);
  // How often each child has been made, keyed by the id that it had the first time.
  std::map<uint64_t, uint64_t> children_made_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::core
