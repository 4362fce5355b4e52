// What a group's members tell each other about newcomers.
#include <algorithm>
#include <utility>

#include "core/membership/membership.h"
#include "core/net/wire.h"

namespace plait::core {
namespace {

bool HasAdmission(const EventLog& log) {
  return std::ranges::count(log.events(), Event::Kind::kAdmitted, &Event::kind) != 0;
}

}  // namespace

void Membership::AnnounceNotice(int waiting, std::string record) {
  const MutexLock lock(mutex());
  Spread({notice_.version + 1, waiting, std::move(record)});
}

// A group that has lost a rank admits nobody, so a notice needs no way around the lost.
void Membership::Spread(Notice notice, int heard_from) {
  if (notice.version <= notice_.version) return;
  notice_ = std::move(notice);
  const std::string encoded = Encode(notice_.version, notice_.waiting, notice_.record);
  for (const int neighbor : neighbors_) {
    if (neighbor != heard_from && !log_.Gone(neighbor))
      Send(neighbor, GroupFrame::kNotice, encoded);
  }
  if (on_first_notice_) std::exchange(on_first_notice_, nullptr)(notice_);
  mesh_->changed.notify_all();
}

void Membership::OnFirstNotice(std::function<void(const Notice&)> listener) {
  const MutexLock lock(mutex());
  on_first_notice_ = std::move(listener);
  if (on_first_notice_ && notice_.version != 0) std::exchange(on_first_notice_, nullptr)(notice_);
}

int Membership::AwaitWaiting(Time deadline) {
  MutexLock lock(mutex());
  const auto succeeded = [&]() PLAIT_REQUIRES(mutex()) {
    return log_.Find(Event::Kind::kProposal, rank_) != nullptr;
  };
  mesh_->Await(lock, deadline, [&]() PLAIT_REQUIRES(mutex()) {
    return notice_.waiting > 0 || succeeded() || log_.AnyGone() || log_.GroupCause();
  });
  return succeeded() ? 0 : notice_.waiting;
}

void Membership::AnnounceAdmission() {
  const MutexLock lock(mutex());
  if (!HasAdmission(log_)) Publish(OwnEvent(Event::Kind::kAdmitted));
}

// To give up early is always safe: the members then lose this rank, as they might at any time.
void Membership::AwaitAdmission(Time deadline) {
  Await(deadline,
        [](const EventLog& log) { return HasAdmission(log) || log.AnyGone() || log.GroupCause(); });
  if (!Read(HasAdmission)) {
    Fail(PLAIT_ERROR_PEER_LOST, "a rank was lost before the members had agreed to go on together");
  }
}

}  // namespace plait::core
