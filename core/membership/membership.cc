#include "core/membership/membership.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <utility>

#include "core/net/shortage.h"
#include "core/os/per_process.h"

namespace plait::core {
namespace {

using Kind = Event::Kind;

constexpr size_t kFragmentBytes = size_t{1} << 20;
// Long enough that a job which is ending makes no new connections.
constexpr auto kRepairDelay = 200ms;
// A member may have finished creating this group just before it began to shrink the parent.
constexpr auto kShrinkerGrace = 200ms;
constexpr auto kSentinelPatience = 2s;

// A process that exits without destroying its groups still says goodbye, so that the ranks which
// are finishing its last collective do not take it for dead. It does so after the application's
// exit handlers, which may use its groups.
struct LiveMemberships {
  std::mutex mutex;
  std::set<Membership*> all;
};

// The priority puts it after the engines' flush, which has none.
[[gnu::destructor(101)]] void LeaveAll() {
  LiveMemberships& live = PerProcess<LiveMemberships>();
  const std::lock_guard lock(live.mutex);
  for (Membership* membership : live.all) membership->Leave("exited");
  std::set<Mesh*> meshes;
  for (const Membership* membership : live.all) meshes.insert(membership->mesh().get());
  for (Mesh* mesh : meshes) {
    auto mesh_lock = mesh->hub().Lock();
    mesh->hub().AwaitFlush(mesh_lock);
  }
}

}  // namespace

Membership::Membership(std::shared_ptr<Mesh> mesh, uint64_t id, std::vector<int> members, int rank)
    : mesh_(std::move(mesh)), id_(id), members_(std::move(members)), rank_(rank), log_(size()) {
  for (int member = 0; member < size(); ++member) ranks_by_job_rank_[members_[member]] = member;
  {
    const auto lock = mesh_->hub().Lock();
    for (int distance = 1; distance < size(); distance *= 2) {
      Befriend((rank_ + distance) % size());
      Befriend((rank_ + size() - distance) % size());
    }
    mesh_->Attach(id_, *this);
  }
  LiveMemberships& live = PerProcess<LiveMemberships>();
  const std::lock_guard lock(live.mutex);
  live.all.insert(this);
}

Membership::~Membership() {
  {
    LiveMemberships& live = PerProcess<LiveMemberships>();
    const std::lock_guard lock(live.mutex);
    live.all.erase(this);
  }
  Leave("left the group");
  const auto lock = mesh_->hub().Lock();
  mesh_->Detach(id_, Cat(Encode(Message::kEvent), EncodeEvent(*log_.Find(Kind::kLeft, rank_))));
}

Event Membership::Own(Kind kind) const {
  const std::atomic<int64_t>& progress = kind == Kind::kResponsive ? called_ : finished_;
  return {.kind = kind, .rank = rank_, .sequence = progress.load(std::memory_order_relaxed)};
}

void Membership::Announce(Kind kind, plait_status status, std::string reason, int index) {
  Event event = Own(kind);
  event.status = status;
  event.reason = std::move(reason);
  event.index = index;
  const auto lock = mesh_->hub().Lock();
  Spread(std::move(event));
}

void Membership::AnnounceRanks(Kind kind, int index, std::vector<int> ranks) {
  const auto lock = mesh_->hub().Lock();
  for (int rank = 0; rank < size(); ++rank) {
    const bool left_out = !std::ranges::binary_search(ranks, rank) && !log_.Ceased(rank);
    if (left_out) mesh_->HideExitFrom(members_[rank]);
  }
  Spread({.kind = kind, .rank = rank_, .index = index, .ranks = std::move(ranks)});
}

void Membership::Leave(const char* how) {
  if (unfinished_sends_.load(std::memory_order_relaxed) != 0) {
    Announce(Kind::kDisconnected, PLAIT_ERROR_PEER_LOST,
             Cat("rank ", rank_, " ", how, " with sends unfinished"), -1);
  }
  Event event = Own(Kind::kLeft);
  event.reason = how;
  const auto lock = mesh_->hub().Lock();
  // A rank that was left out must not take this for a reason to go on without the rest.
  if (const Event* decision = log_.Find(Kind::kDecision, rank_)) event.ranks = decision->ranks;
  // Whoever would see this process's connections close must hear it first.
  for (int member = 0; member < size(); ++member) {
    if (mesh_->Linked(members_[member])) Befriend(member);
  }
  Spread(std::move(event));
}

void Membership::Listen(std::function<void(Kind)> listener) {
  const auto lock = mesh_->hub().Lock();
  listener_ = std::move(listener);
  if (!listener_) return;
  for (const Event& event : log_.events()) listener_(event.kind);
}

void Membership::SendParcel(int rank, std::string_view parcel) {
  const auto lock = mesh_->hub().Lock();
  SendFragments(rank, parcel);
}

std::optional<std::string> Membership::TakeParcel(int rank) {
  const auto lock = mesh_->hub().Lock();
  std::deque<std::string>& arrived = parcels_[rank];
  if (arrived.empty()) return std::nullopt;
  std::string parcel = std::move(arrived.front());
  arrived.pop_front();
  return parcel;
}

void Membership::ListenForParcels(std::function<void()> listener) {
  const auto lock = mesh_->hub().Lock();
  parcel_listener_ = std::move(listener);
}

bool Membership::Await(Time deadline, const std::function<bool(const EventLog&)>& done) {
  auto lock = mesh_->hub().Lock();
  return mesh_->hub().Await(lock, deadline, [&] { return done(log_); });
}

void Membership::Spread(Event event, int heard_from) {
  event.heard = Clock::now();
  const Kind kind = event.kind;
  const std::string encoded = EncodeEvent(event);
  if (!log_.Add(std::move(event))) return;
  for (const int neighbor : neighbors_) {
    // One that another rank cannot reach may still hear this one, and so learn that it is out.
    if (neighbor == heard_from || log_.Ceased(neighbor)) continue;
    Send(neighbor, Message::kEvent, encoded);
  }
  if (kind == Kind::kTimedOut) Spread(Own(Kind::kResponsive));
  if (kind == Kind::kDead || kind == Kind::kEnded || kind == Kind::kLeft ||
      kind == Kind::kUnreachable) {
    repair_at_ = std::min(repair_at_, Clock::now() + kRepairDelay);
  }
  if (listener_) listener_(kind);
}

void Membership::Befriend(int rank) {
  if (rank == rank_ || log_.Gone(rank) || !neighbors_.insert(rank).second) return;
  mesh_->Watch(members_[rank]);
  for (const Event& event : log_.events()) Send(rank, Message::kEvent, EncodeEvent(event));
}

void Membership::Send(int rank, Message type, std::string_view body) {
  mesh_->Send(members_[rank], id_, Cat(Encode(type), body));
}

void Membership::SendFragments(int rank, std::string_view parcel) {
  for (; parcel.size() > kFragmentBytes; parcel.remove_prefix(kFragmentBytes)) {
    Send(rank, Message::kFragment, parcel.substr(0, kFragmentBytes));
  }
  Send(rank, Message::kLastFragment, parcel);
}

void Membership::OnMessage(int sender, std::string_view message) {
  const auto member = ranks_by_job_rank_.find(sender);
  if (member == ranks_by_job_rank_.end()) Reader::Malformed();
  const int from = member->second;
  Reader reader(message);
  const auto type = reader.Number<Message>();
  if (type == Message::kEvent) return Spread(DecodeEvent(reader, size()), from);
  fragments_[from] += reader.rest();
  if (type == Message::kLastFragment) {
    parcels_[from].push_back(std::move(fragments_.extract(from).mapped()));
    if (parcel_listener_) parcel_listener_();
  }
}

void Membership::OnLoss(int job_rank, Fate fate, const std::string& why) {
  const auto member = ranks_by_job_rank_.find(job_rank);
  if (member == ranks_by_job_rank_.end() || log_.Ceased(member->second)) return;
  const int rank = member->second;
  const bool was_watched = !new_neighbors_.contains(rank) || mesh_->Met(job_rank);
  if (fate == Fate::kDead) {
    Spread({.kind = was_watched ? Kind::kDead : Kind::kEnded,
            .rank = rank,
            .reason = "died or left the group"});
  } else if (was_watched) {
    Spread({.kind = Kind::kUnreachable,
            .rank = rank,
            .reason = Cat("died or is cut off: rank ", rank_, " cannot connect to it, as ", why)});
  } else {
    Spread({.kind = Kind::kUnreachable,
            .rank = rank,
            .index = 1,
            .reason = "died, left the group or is cut off"});
  }
}

// Closes the ring around the members that are gone, so that the rest stay connected.
Time Membership::OnTick(Time now) {
  if (now < repair_at_) return repair_at_;
  repair_at_ = kNever;
  for (const int step : {1, size() - 1}) {
    int next = (rank_ + step) % size();
    while (next != rank_ && log_.Gone(next)) next = (next + step) % size();
    if (!neighbors_.contains(next)) new_neighbors_.insert(next);
    Befriend(next);
  }
  return kNever;
}

std::vector<std::string> Membership::Allgather(std::string blob, const Deadline& deadline) {
  std::vector<int> all(size());
  std::iota(all.begin(), all.end(), 0);
  return AllgatherAmong(all, std::move(blob), deadline);
}

// Bruck's algorithm: after each round a rank has twice as many blobs, its own and those after it.
std::vector<std::string> Membership::AllgatherAmong(std::span<const int> ranks, std::string blob,
                                                    const Deadline& deadline) {
  const size_t own = std::ranges::find(ranks, rank_) - ranks.begin();
  std::vector<std::string> blobs;
  blobs.push_back(std::move(blob));
  auto lock = mesh_->hub().Lock();
  for (size_t distance = 1; distance < ranks.size(); distance *= 2) {
    const size_t count = std::min(distance, ranks.size() - distance);
    std::string parcel;
    for (size_t i = 0; i < count; ++i) Put(parcel, blobs[i]);
    SendFragments(ranks[(own + ranks.size() - distance) % ranks.size()], parcel);
    std::deque<std::string>& arrived = parcels_[ranks[(own + distance) % ranks.size()]];
    AwaitCreation(lock, deadline, [&] { return !arrived.empty(); });
    Reader reader(arrived.front());
    for (size_t i = 0; i < count; ++i) blobs.emplace_back(reader.Bytes());
    arrived.pop_front();
  }
  std::ranges::rotate(blobs, blobs.end() - static_cast<ptrdiff_t>(own));
  return blobs;
}

void Membership::CheckCreation(const Deadline& deadline) {
  auto lock = mesh_->hub().Lock();
  AwaitCreation(lock, deadline, [&] { return Clock::now() < deadline.at && !CreationCause(); });
}

void Membership::AwaitSentinels() {
  auto lock = mesh_->hub().Lock();
  mesh_->hub().Await(lock, Clock::now() + kSentinelPatience, [&] {
    return std::ranges::all_of(neighbors_, [&](int rank) {
      return log_.Gone(rank) || mesh_->CanProveDeath(members_[rank]);
    });
  });
}

std::optional<Cause> Membership::CreationCause() const {
  std::optional<Cause> cause = log_.CreationCause();
  if (cause || parent_ == nullptr) return cause;
  const EventLog& parents = parent_->log_;
  if (parents.Find(Kind::kProposal, parent_->rank_) != nullptr) return std::nullopt;
  for (const Event& event : parents.events()) {
    if (event.kind != Kind::kProposal ||
        !ranks_by_job_rank_.contains(parent_->members_[event.rank])) {
      continue;
    }
    cause = parents.GroupCause().value_or(Cause{PLAIT_ERROR_ABORTED});
    cause->message = Cat("the parent group has failed, and its rank ", event.rank,
                         " is shrinking it: ", cause->message);
    cause->fail_after = event.heard + kShrinkerGrace;
    break;
  }
  return cause;
}

void Membership::AwaitCreation(std::unique_lock<std::mutex>& lock, const Deadline& deadline,
                               const std::function<bool()>& done) {
  while (!done()) {
    const std::optional<Cause> cause = CreationCause();
    const Time now = Clock::now();
    if (cause && now >= cause->fail_after) throw Error(cause->status, cause->message);
    if (const auto shortage = LastingShortage(); shortage && !cause) {
      Fail(PLAIT_ERROR_LIMIT, "rank ", rank_, " ", *shortage);
    }
    if (!cause && now >= deadline.at) {
      Event overdue = Own(Kind::kTimedOut);
      overdue.reason = Cat("rank ", rank_, " timed out after ", deadline.timeout_ms, " ms");
      Spread(std::move(overdue));
      continue;
    }
    const auto heard = [&] {
      return log_.events().size() + (parent_ != nullptr ? parent_->log_.events().size() : 0);
    };
    const size_t known = heard();
    mesh_->hub().Await(lock, cause ? cause->fail_after : deadline.at,
                       [&] { return done() || heard() != known || (!cause && LastingShortage()); });
  }
}

}  // namespace plait::core
