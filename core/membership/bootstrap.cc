#include "core/membership/bootstrap.h"

#include <algorithm>
#include <cassert>
#include <numeric>
#include <utility>

#include "core/net/shortage.h"
#include "core/net/wire.h"
#include "core/settings/settings.h"

namespace plait::core {

Bootstrap::Bootstrap(Membership& membership, Deadline deadline, const Membership* parent)
    : membership_(membership), deadline_(deadline), parent_(parent), all_ranks_(size()) {
  assert(parent == nullptr || parent->mesh() == membership.mesh());
  std::iota(all_ranks_.begin(), all_ranks_.end(), 0);
}

// Bruck's algorithm: after each round a rank has twice as many blobs, its own and those after it.
std::vector<std::string> Bootstrap::Allgather(std::span<const int> ranks, std::string blob) {
  const size_t own = std::ranges::find(ranks, rank()) - ranks.begin();
  assert(own < ranks.size());
  std::vector<std::string> blobs;
  blobs.push_back(std::move(blob));
  for (size_t distance = 1; distance < ranks.size(); distance *= 2) {
    const size_t count = std::min(distance, ranks.size() - distance);
    std::string sent;
    for (size_t i = 0; i < count; ++i) Put(sent, blobs[i]);
    MutexLock lock(membership_.mutex());
    Mailbox& mailbox = membership_.mailbox();
    mailbox.Send(ranks[(own + ranks.size() - distance) % ranks.size()], sent);
    lock.unlock();
    std::optional<std::string> received;
    Await([&] {
      return (received = mailbox.Take(ranks[(own + distance) % ranks.size()])) != std::nullopt;
    });
    Reader reader(*received);
    for (size_t i = 0; i < count; ++i) blobs.emplace_back(reader.Bytes());
  }
  std::ranges::rotate(blobs, blobs.end() - static_cast<ptrdiff_t>(own));
  return blobs;
}

void Bootstrap::Check() {
  Await([&]() PLAIT_REQUIRES(membership_.mutex()) {
    return Clock::now() < deadline_.at && !FindFailure();
  });
}

void Bootstrap::Finish() {
  Allgather("");
  membership_.Finished(0);
}

void Bootstrap::Abort(const Error& error) {
  membership_.Announce(Event::Kind::kFailed, error.status(), error.what());
}

std::optional<Cause> Bootstrap::FindFailure() const {
  std::optional<Cause> cause = membership_.log().CreationCause();
  if (cause || parent_ == nullptr) return cause;
  parent_->mutex().AssertHeld();  // The two share a mesh.
  const EventLog& log = parent_->log();
  if (log.Find(Event::Kind::kProposal, parent_->rank()) != nullptr) return std::nullopt;
  for (const Event& event : log.events()) {
    if (event.kind != Event::Kind::kProposal) continue;
    if (membership_.RankOf(parent_->members()[event.rank]) < 0) continue;
    cause = log.GroupCause().value_or(Cause{PLAIT_ERROR_ABORTED});
    cause->message = Cat("the parent group has failed, and its rank ", event.rank,
                         " is shrinking it: ", cause->message);
    cause->fail_after = event.heard + kParentShrinkGrace;
    break;
  }
  return cause;
}

void Bootstrap::Await(const std::function<bool()>& done) {
  MutexLock lock(membership_.mutex());
  while (!done()) {
    const std::optional<Cause> cause = FindFailure();
    const Time now = Clock::now();
    if (cause && now >= cause->fail_after) throw Error(cause->status, cause->message);
    if (const auto shortage = LastingShortage(); shortage && !cause) {
      Fail(PLAIT_ERROR_LIMIT, "rank ", rank(), " ", *shortage);
    }
    if (cause || now < deadline_.at) {
      membership_.mesh()->AwaitChange(lock, cause ? cause->fail_after : deadline_.at);
      continue;
    }
    lock.unlock();
    membership_.Announce(Event::Kind::kTimedOut, PLAIT_ERROR_TIMEOUT,
                         Cat("rank ", rank(), " timed out after ", deadline_.timeout_ms, " ms"));
    lock.lock();
  }
}

}  // namespace plait::core
