// How a group gives way to the next: by shrinking, admitting or merging.
//
// To grow, the members first set the larger group up on trial. Then all three calls hold the same
// agreement on who survives. If every survivor has the trial group, all go on in it. Otherwise none
// does. So a member that calls shrink ends up with those that called admit.
#include <algorithm>
#include <numeric>
#include <utility>

#include "core/group/group.h"
#include "core/group/world.h"
#include "core/os/process.h"
#include "core/text/hash.h"

namespace plait::core {

Group::Interruptible::Interruptible(Group* group, Membership& membership, plait_status status)
    : group_(group) {
  if (group == nullptr) return;
  const auto interrupt = [&membership, status](const Cause& cause) {
    membership.Announce(Event::Kind::kFailed, status, cause.message);
  };
  const MutexLock lock(group->mutex_);
  if (group->abort_) interrupt(*group->abort_);
  group->interrupt_ = interrupt;
}

Group::Interruptible::~Interruptible() {
  if (group_ == nullptr) return;
  const MutexLock lock(group_->mutex_);
  group_->interrupt_ = nullptr;
}

void Group::Abort(const Cause& cause) {
  engine_->Abort(cause);
  const MutexLock lock(mutex_);
  if (!abort_) abort_ = cause;
  if (interrupt_) interrupt_(cause);
}

void Group::ThrowIfAborted() {
  const MutexLock lock(mutex_);
  if (abort_) Fail(PLAIT_ERROR_ABORTED, abort_->message);
}

std::unique_ptr<Group> Group::Shrink(const plait_group_config& given) {
  const GroupConfig config = config_.ForChild(given, config_.name);
  // Where a failure is already known, the other ranks should report that as the cause.
  Abort(membership_->Read([](const EventLog& log) { return log.GroupCause(); })
            .value_or(Cause{PLAIT_ERROR_ABORTED, Cat("rank ", rank(), " is shrinking the group")}));
  const MutexLock lock(succession_mutex_);
  try {
    if (has_successor_) CheckNotSucceeded();
    if (unfinished_) {
      return GroupOfSurvivors(config, AgreeOnSurvivors(*unfinished_, config.timeout_ms));
    }
    std::vector<int> survivors = Survivors(config.timeout_ms);
    std::unique_ptr<Group> grown = ConcludeTrial(survivors);
    return grown ? std::move(grown) : GroupOfSurvivors(config, std::move(survivors));
  } catch (const Error& error) {
    Fail(error.status(), engine_->ErrorPrefix(), "cannot shrink: ", error.what());
  }
}

// A rank that is lost while the new group is being built leaves that group to be shrunk in turn.
// Members that had finished building it do the same when they next use it. So does this rank's next
// shrink, if this one fails: were it to start over, it could take the others' leaving for their
// end.
std::unique_ptr<Group> Group::GroupOfSurvivors(const GroupConfig& config,
                                               std::vector<int> survivors) {
  for (int retries = 0;; survivors = AgreeOnSurvivors(*unfinished_, config.timeout_ms)) {
    const Membership& last = unfinished_ ? *unfinished_ : *membership_;
    const uint64_t seed = Mix(Mix(last.id(), Hash("shrink")), times_shrunk_);
    const std::shared_ptr<Membership> membership = last.NextEpoch(
        std::accumulate(survivors.begin(), survivors.end(), seed, Mix), last.JobRanks(survivors));
    Debug(
        Cat(engine_->ErrorPrefix(), "epoch ", membership->epoch(), " has ", NameRanks(survivors)));
    // A second successor of one group needs all the members of the first.
    const bool is_repeat = times_shrunk_ != 0;
    if (is_repeat) {
      ++times_shrunk_;
    } else {
      unfinished_ = membership;
    }
    try {
      auto group = std::make_unique<Group>(config, membership, Deadline::In(config.timeout_ms));
      for (int member = 0; member < group->size(); ++member) {
        group->numbers_[member] = numbers_[membership_->RankOf(membership->members()[member])];
      }
      group->KeepListening(point());
      if (!is_repeat) ++times_shrunk_;
      unfinished_.reset();
      return group;
    } catch (const Error& error) {
      if (is_repeat || error.status() != PLAIT_ERROR_PEER_LOST) throw;
      // A stray caller, such as a newcomer at a dead rank's port, can spoil a plugin's start.
      const bool any_gone = membership->Read([](const EventLog& log) { return log.AnyGone(); });
      if (!any_gone && ++retries > kMaxShrinkRetries) throw;
    }
  }
}

void Group::CheckNotSucceeded() const {
  const auto has_proposed = [&](const EventLog& log) {
    return log.Find(Event::Kind::kProposal, rank()) != nullptr;
  };
  if (!membership_->Read(has_proposed)) return;
  Fail(PLAIT_ERROR_INVALID,
       "this group has been succeeded; use the one that shrink, admit or merge gave");
}

std::unique_ptr<Group> Group::FromOffer(GroupConfig config, const Offer& offer,
                                        const std::shared_ptr<SocketMesh>& mesh,
                                        const JoinPoint& point, Group* parent) {
  const std::vector<std::string>& addresses = offer.job.addresses;
  const auto own = std::ranges::find(addresses, mesh->address().ToString());
  if (own == addresses.end()) Reader::Malformed();
  const int rank = static_cast<int>(own - addresses.begin());
  if (config.device.local_rank < 0) config.device.local_rank = LocalRank(offer.job, rank);
  const std::shared_ptr<Membership> membership =
      StartJob(mesh, offer.job, rank, point.secret, offer.epoch);
  // To the other side, a rank that gives up is simply lost.
  const Interruptible interruptible(parent, *membership, PLAIT_ERROR_PEER_LOST);
  auto group =
      std::make_unique<Group>(std::move(config), membership, Deadline::In(offer.timeout_ms));
  group->numbers_ = offer.numbers;
  const MutexLock lock(group->mutex_);
  group->point_ = point;
  return group;
}

void Group::Propose(std::unique_ptr<Group> trial) {
  trial_ = std::move(trial);
  membership_->Announce(Event::Kind::kReadyToGrow, PLAIT_OK, "");
}

std::vector<int> Group::Survivors(uint64_t timeout_ms, Quorum quorum) {
  StopListening();
  try {
    return AgreeOnSurvivors(*membership_, timeout_ms, quorum);
  } catch (const Error& error) {
    // With no majority yet, a later shrink may still find that all have the trial group.
    if (error.status() == PLAIT_ERROR_NOT_MEMBER) trial_.reset();
    throw;
  }
}

std::unique_ptr<Group> Group::ConcludeTrial(const std::vector<int>& survivors) {
  std::unique_ptr<Group> trial = std::move(trial_);
  if (!membership_->Read([&](const EventLog& log) { return log.AllReadyToGrow(survivors); })) {
    return nullptr;
  }
  if (!trial) Fail(PLAIT_ERROR_NOT_MEMBER, "the other ranks went on without this one");
  has_successor_ = true;
  trial->membership_->AnnounceAdmission();
  trial->KeepListening(trial->point());
  return trial;
}

}  // namespace plait::core
