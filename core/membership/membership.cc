#include "core/membership/membership.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "core/net/wire.h"
#include "core/os/per_process.h"
#include "core/settings/settings.h"

namespace plait::core {
namespace {

using Kind = Event::Kind;

// A process that exits without destroying its groups still says goodbye, so that the ranks which
// are finishing its last collective do not take it for dead. It does so after the application's
// exit handlers, which may use its groups.
struct LiveMemberships {
  Mutex mutex;  // Taken before any mesh's.
  std::set<Membership*> all PLAIT_GUARDED_BY(mutex);
};

// The priority runs this after the engines have flushed their sends, in a destructor with none.
[[gnu::destructor(101)]] void LeaveAll() {
  LiveMemberships& live = PerProcess<LiveMemberships>();
  const MutexLock lock(live.mutex);
  for (Membership* membership : live.all) membership->Leave("exited");
  std::set<Mesh*> meshes;
  for (const Membership* membership : live.all) meshes.insert(membership->mesh().get());
  for (Mesh* mesh : meshes) {
    MutexLock mesh_lock(mesh->mutex);
    mesh->Flush(mesh_lock);
  }
}

}  // namespace

Membership::Membership(std::shared_ptr<Mesh> mesh, uint64_t id, std::vector<int> members, int epoch)
    : mesh_(std::move(mesh)),
      id_(id | 1),
      epoch_(epoch),
      members_(std::move(members)),
      log_(size()),
      mailbox_(std::bind_front(&Membership::Send, this)) {
  for (int member = 0; member < size(); ++member) ranks_by_job_rank_[members_[member]] = member;
  rank_ = RankOf(mesh_->rank());
  assert(rank_ >= 0 && ranks_by_job_rank_.size() == members_.size());
  {
    const MutexLock lock(mutex());
    for (int distance = 1; distance < size(); distance *= 2) {
      AddNeighbor((rank_ + distance) % size());
      AddNeighbor((rank_ + size() - distance) % size());
    }
    mesh_->Attach(id_, *this);
  }
  LiveMemberships& live = PerProcess<LiveMemberships>();
  const MutexLock lock(live.mutex);
  live.all.insert(this);
}

Membership::~Membership() {
  {
    LiveMemberships& live = PerProcess<LiveMemberships>();
    const MutexLock lock(live.mutex);
    live.all.erase(this);
  }
  Leave("left the group");
  const MutexLock lock(mutex());
  mesh_->Detach(id_, Cat(Encode(GroupFrame::kEvent), EncodeEvent(*log_.Find(Kind::kLeft, rank_))));
}

int Membership::RankOf(int job_rank) const {
  const auto found = ranks_by_job_rank_.find(job_rank);
  return found != ranks_by_job_rank_.end() ? found->second : -1;
}

int Membership::Translate(const Membership& other, int rank) const {
  if (other.mesh_ == mesh_) return RankOf(other.members_[rank]);
  const std::vector<uint64_t>& identities = mesh_->job().identities;
  return RankOf(
      static_cast<int>(std::ranges::find(identities, other.IdentityOf(rank)) - identities.begin()));
}

Event Membership::OwnEvent(Kind kind) const {
  const std::atomic<int64_t>& progress = kind == Kind::kResponsive ? called_ : finished_;
  return {.kind = kind, .rank = rank_, .sequence = progress.load(std::memory_order_relaxed)};
}

void Membership::Announce(Kind kind, plait_status status, std::string reason, int index) {
  Event event = OwnEvent(kind);
  event.status = status;
  event.reason = std::move(reason);
  event.index = index;
  const MutexLock lock(mutex());
  Publish(std::move(event));
}

void Membership::AnnounceRanks(Kind kind, int index, std::vector<int> ranks) {
  assert(std::ranges::is_sorted(ranks));
  const MutexLock lock(mutex());
  for (int rank = 0; rank < size(); ++rank) {
    const bool left_out = !std::ranges::binary_search(ranks, rank) && !log_.ProvenGone(rank);
    if (left_out) mesh_->HideExitFrom(members_[rank]);
  }
  Publish({.kind = kind, .rank = rank_, .index = index, .ranks = std::move(ranks)});
}

void Membership::AllowAborts(AbortScope scope) {
  const MutexLock lock(mutex());
  allowed_aborts_ = scope;
  // By position, since an answer adds to the log.
  for (size_t i = 0; i < log_.events().size(); ++i) {
    const Event& event = log_.events()[i];
    if (event.kind == Kind::kReadyForAbort) AnswerAbort(event.index);
  }
}

void Membership::AnswerAbort(int scope) {
  if (scope > static_cast<int>(allowed_aborts_)) return;
  Publish({.kind = Kind::kReadyForAbort, .rank = rank_, .index = scope});
}

std::function<bool()> Membership::AddCall(CallSeries series, uint64_t signature, bool predicted) {
  const MutexLock lock(mutex());
  CallVotes& votes = VotesOn(series);
  const uint64_t number = votes.Add(signature, predicted);
  if (number == 0) return nullptr;
  return [&votes, number] { return votes.Won(number); };
}

CallVotes& Membership::VotesOn(CallSeries series) {
  if (const auto known = votes_.find(series); known != votes_.end()) return known->second;
  const bool in_pair = series.peer >= 0;
  const auto send = [this, series, in_pair](int to, std::string_view body) {
    mutex().AssertHeld();
    Send(in_pair ? series.peer : to, GroupFrame::kVote, Cat(Encode(series.kind), body));
  };
  const int own = in_pair ? static_cast<int>(rank_ > series.peer) : rank_;
  return votes_.try_emplace(series, own, in_pair ? 2 : size(), send).first->second;
}

void Membership::Leave(const char* how) {
  if (unfinished_sends_.load(std::memory_order_relaxed) != 0) {
    Announce(Kind::kDisconnected, PLAIT_ERROR_PEER_LOST,
             Cat("rank ", rank_, " ", how, " with sends unfinished"), -1);
  }
  Event event = OwnEvent(Kind::kLeft);
  event.reason = how;
  const MutexLock lock(mutex());
  // Pass on the outcome of a shrink, or a rank that was left out might go on alone.
  if (const Event* decision = log_.Find(Kind::kDecision, rank_)) event.ranks = decision->ranks;
  // Every connected member gets the goodbye directly, before it sees the connection close.
  for (int member = 0; member < size(); ++member) {
    if (mesh_->IsConnected(members_[member])) AddNeighbor(member);
  }
  Publish(std::move(event));
}

void Membership::Listen(std::function<void(Kind)> listener) {
  const MutexLock lock(mutex());
  listener_ = std::move(listener);
  if (!listener_) return;
  for (const Event& event : log_.events()) listener_(event.kind);
}

bool Membership::Await(Time deadline, const std::function<bool(const EventLog&)>& done) {
  MutexLock lock(mutex());
  return mesh_->Await(lock, deadline, [&]() PLAIT_REQUIRES(mutex()) { return done(log_); });
}

void Membership::AwaitSentinels() {
  MutexLock lock(mutex());
  const auto ready = [&](int rank) PLAIT_REQUIRES(mutex()) {
    return log_.Gone(rank) || mesh_->CanProveDeath(members_[rank]);
  };
  mesh_->Await(lock, Clock::now() + kSentinelSetupTimeout,
               [&]() PLAIT_REQUIRES(mutex()) { return std::ranges::all_of(neighbors_, ready); });
}

void Membership::Publish(Event event, int heard_from) {
  event.heard = Clock::now();
  const Kind kind = event.kind;
  const int index = event.index;
  const std::string encoded = EncodeEvent(event);
  if (!log_.Add(std::move(event))) return;
  for (const int neighbor : neighbors_) {
    // An unreachable neighbor may still hear from this rank, and so learn that it is left out.
    if (neighbor == heard_from || log_.ProvenGone(neighbor)) continue;
    Send(neighbor, GroupFrame::kEvent, encoded);
  }
  if (kind == Kind::kTimedOut) Publish(OwnEvent(Kind::kResponsive));
  if (kind == Kind::kReadyForAbort) AnswerAbort(index);
  if (kind == Kind::kDead || kind == Kind::kEnded || kind == Kind::kLeft ||
      kind == Kind::kUnreachable) {
    repair_at_ = std::min(repair_at_, Clock::now() + kRingRepairDelay);
  }
  if (listener_) listener_(kind);
  mesh_->changed.notify_all();
}

void Membership::AddNeighbor(int rank) {
  if (rank == rank_ || log_.Gone(rank) || !neighbors_.insert(rank).second) return;
  mesh_->Watch(members_[rank]);
  for (const Event& event : log_.events()) Send(rank, GroupFrame::kEvent, EncodeEvent(event));
}

void Membership::Send(int rank, GroupFrame type, std::string_view body) {
  mesh_->Send(members_[rank], id_, Cat(Encode(type), body));
}

void Membership::OnMessage(int sender, std::string_view message) {
  const int from = RankOf(sender);
  if (from < 0) Reader::Malformed();
  Reader reader(message);
  const auto type = reader.Number<GroupFrame>();
  if (type == GroupFrame::kEvent) {
    Event event = DecodeEvent(reader, size());
    // A rank that was cut off found everyone else unreachable. That must not evict them.
    const bool was_cut_off = log_.Gone(from) && !log_.ProvenGone(from);
    if (event.kind != Kind::kUnreachable || !was_cut_off) Publish(std::move(event), from);
    return;
  }
  if (type == GroupFrame::kNotice) {
    return Spread({reader.Number(), reader.Number<int>(), std::string(reader.Bytes())}, from);
  }
  if (type != GroupFrame::kVote) return mailbox_.OnFrame(from, type, reader.rest());
  const auto kind = reader.Number<CallSeries::Kind>();
  if (kind > CallSeries::Kind::kMessagesDown) Reader::Malformed();
  VotesOn({kind, kind == CallSeries::Kind::kCollectives ? -1 : from}).OnFrame(reader.rest());
}

void Membership::OnLoss(int job_rank, PeerState state, const std::string& why) {
  const int rank = RankOf(job_rank);
  if (rank < 0 || log_.ProvenGone(rank)) return;
  // A rank that was first dialed to repair the ring may have left before, its goodbye unheard.
  const bool was_watched = !repair_neighbors_.contains(rank) || mesh_->HasAnswered(job_rank);
  if (state == PeerState::kDead) {
    Publish({.kind = was_watched ? Kind::kDead : Kind::kEnded,
             .rank = rank,
             .reason = "died or left the group"});
  } else if (was_watched) {
    Publish({.kind = Kind::kUnreachable,
             .rank = rank,
             .reason = Cat("died or is cut off: rank ", rank_, " cannot connect to it, as ", why)});
  } else {
    Publish({.kind = Kind::kUnreachable,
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
    if (!neighbors_.contains(next)) repair_neighbors_.insert(next);
    AddNeighbor(next);
  }
  return kNever;
}

}  // namespace plait::core
