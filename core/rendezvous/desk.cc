// Rank 0's listener, at which the others check in.
#include <list>
#include <map>
#include <set>
#include <utility>

#include "core/net/hub.h"
#include "core/net/shortage.h"
#include "core/operation/traits.h"
#include "core/os/process.h"
#include "core/rendezvous/join_protocol.h"
#include "core/rendezvous/mover.h"

namespace plait::core {
namespace {

// How long rank 0 waits, after a failure, so that latecomers hear of it too.
constexpr auto kLinger = 500ms;
// How often the desk looks in the store for a rank that cannot reach it.
constexpr auto kLookEvery = 50ms;
// How long a rank whose TCP connection broke has to come back.
constexpr auto kReturnPatience = 1s;
// A caller with the wrong secret may be a stranger, so the rank that it claimed still gets a while.
constexpr auto kRefusalPatience = 8s;

class Desk final : Hub::Handler {
 public:
  Desk(JoinRequest& request, const Address& host)
      : request_(request),
        size_(request.launch.place.size),
        job_{RandomId(), std::vector<std::string>(size_), RandomBytes(kSignatureBytes)},
        relays_(size_),
        hub_(host) {
    job_.addresses[0] = request.listen(host).ToString();
    hub_.Start(JoinCredentials(request, job_.id), *this);
  }
  ~Desk() { hub_.Stop(); }

  // Nothing if another desk must open, on `next_host`.
  std::optional<Job> Run() {
    Publish();
    AwaitGuests();
    auto lock = hub_.Lock();
    if (!next_host_ && !failure_) Distribute(lock);
    lock.unlock();

    // Before any rank hears, so that none can go on to its next join and find this one's remains.
    request_.store->Remove(Ticket::Key(request_.name));
    if (!next_host_) {
      if (far_rank_ || !refused_.empty()) {
        request_.store->Remove(MoveRequest::Key(request_.name));
        request_.store->Remove(MoveRequest::RefusalKey(request_.name));
      }
      request_.store.reset();
    }

    lock.lock();
    verdict_ = next_host_ ? Encode(FromDesk::kMoved)
               : failure_ ? Encode(FromDesk::kFailed, failure_->status(), failure_->what())
                          : Encode(FromDesk::kGo, job_.key);
    for (const auto& [link, rank] : guests_) hub_.Send(link, *verdict_);
    if (next_host_) return std::nullopt;
    if (failure_) Fail(failure_->status(), failure_->what());
    return job_;
  }

  const Address& next_host() const { return *next_host_; }

 private:
  void Publish() {
    const std::string key = Ticket::Key(request_.name);
    const std::string ticket = Ticket{job_.id, hub_.address(), HostIdentity()}.Text();
    std::optional<std::string> old;
    while (!request_.store->CompareSet(key, old, ticket)) {
      old = request_.store->Get(key);
      // If the old ticket's owner is alive and of this job, this fails both of us as duplicates.
      std::string problem;
      if (old) CheckIn(request_, *old, problem);
      if (Clock::now() >= request_.deadline) {
        Fail(PLAIT_ERROR_TIMEOUT, "cannot replace the store's key ", Quote(key));
      }
    }
  }

  bool AllCame() const { return check_ins_ + 1 >= size_; }

  void AwaitGuests() {
    auto lock = hub_.Lock();
    const auto settled = [&] { return failure_ || next_host_ || AllCame(); };
    while (!hub_.Await(lock, std::min(request_.deadline, Clock::now() + kLookEvery), settled)) {
      if (Clock::now() >= request_.deadline) {
        TimeOut(request_.timeout_ms);
        break;
      }
      lock.unlock();
      const Visit visit =
          hub_.address().loopback() ? LookForMoveRequest(request_, job_.id) : Visit{};
      const std::vector<Refusal> refusals = request_.store->refusals();
      lock.lock();
      if (visit.move) Move(*visit.move);
      if (visit.refusal) Note(*visit.refusal);
      for (const Refusal& refusal : refusals) Note(refusal);
      CheckRefused();
      if (const auto shortage = LastingShortage()) Reject(PLAIT_ERROR_LIMIT, *shortage);
    }
    if (failure_ && failure_->status() != PLAIT_ERROR_TIMEOUT) {
      hub_.Await(lock, std::min(request_.deadline, Clock::now() + kLinger),
                 [&] { return AllCame(); });
    }
  }

  void Move(const MoveRequest& move) {
    const std::optional<Address> host = NetworkHost(request_, move);
    if (request_.host_is_fixed && request_.host.loopback()) {
      RejectLoopback(0, move.caller.rank);
    } else if (!host) {
      Reject(PLAIT_ERROR_INVALID,
             Cat("rank ", move.caller.rank, " is on another host, and rank 0 has no route to ",
                 "its addresses (", Join(move.addresses), "); set interface="));
    } else if (!failure_) {
      next_host_ = host;
    }
  }

  void Note(const Refusal& refusal) {
    const bool may_be_ours = refusal.caller.job == CallerOf(request_.name, request_.launch).job &&
                             std::cmp_less(refusal.caller.rank, size_) && refusal.time >= opened_;
    // On one host every rank comes from one launcher, with one secret.
    if (!may_be_ours || request_.launch.hosts == HostCount::kOne) return;
    refused_.emplace(refusal.caller.rank, refusal);
  }

  void CheckRefused() {
    for (const auto& [rank, refusal] : refused_) {
      if (job_.addresses[rank].empty() && Clock::now() >= refusal.time + kRefusalPatience) {
        Reject(PLAIT_ERROR_MISMATCH, Cat("rank 0 turned rank ", rank, " away: ", refusal.reason));
      }
    }
  }

  void Distribute(std::unique_lock<std::mutex>& lock) {
    for (int rank = 0; far_rank_ && rank < size_; ++rank) {
      if (Address::Parse(job_.addresses[rank]).loopback()) return RejectLoopback(rank, *far_rank_);
    }
    distributing_ = true;
    for (const auto& [link, rank] : guests_) SendList(link, rank);
    // A moment more, for a job whose last rank came just in time.
    if (!hub_.Await(lock, std::max(request_.deadline, Clock::now() + kLinger), [&] {
          return failure_ || (std::ssize(ready_) + 1 == size_ && away_.empty());
        })) {
      TimeOut(request_.timeout_ms);
    }
  }

  void SendList(LinkId link, int rank) {
    hub_.Send(link, ParentOf(rank) == 0 ? Encode(FromDesk::kList, job_.addresses)
                                        : Encode(FromDesk::kFetch, relays_[ParentOf(rank)]));
  }

  void OnFrame(LinkId link, std::string_view frame) override {
    Reader reader(frame);
    const auto kind = reader.Number<ToDesk>();
    if (kind == ToDesk::kCheckIn) return Admit(link, reader);
    if (kind == ToDesk::kTrouble) {
      const plait_status status = KnownFailure(reader.Number<plait_status>());
      return Reject(status, std::string(reader.Bytes()));
    }
    const auto guest = guests_.find(link);
    if (guest == guests_.end()) Reader::Malformed();
    if (kind == ToDesk::kReady) ready_.insert(guest->second);
    if (kind == ToDesk::kGiveUp) TimeOut(reader.Number());
  }

  void Admit(LinkId link, Reader& reader) {
    const int rank = reader.Index(kMaxRanks);
    const int size = reader.Index(kMaxRanks + 1);
    const std::string_view job_id = reader.Bytes();
    const bool from_environment = reader.Number<bool>();
    const std::string address = Address::Parse(reader.Bytes()).ToString();
    const std::string_view relay = reader.Bytes();
    const bool far = reader.Number<bool>();
    if (rank >= size) Reader::Malformed();
    if (IsAnotherJob(job_id, from_environment)) return TurnAway(link, job_id);

    const bool returns = rank < size_ && job_.addresses[rank] == address;
    if (verdict_)
      return hub_.Send(link, returns || failure_ ? *verdict_ : Encode(FromDesk::kMoved));
    if (returns) {
      std::erase_if(guests_, [&](const auto& guest) { return guest.second == rank; });
      guests_[link] = rank;
      away_.erase(rank);
      if (distributing_ && !ready_.contains(rank)) SendList(link, rank);
      return;
    }
    guests_[link] = rank;
    ++check_ins_;
    if (far) far_rank_ = rank;
    if (size != size_) {
      Reject(PLAIT_ERROR_MISMATCH,
             Cat("rank ", rank, " says that the size is ", size, " but rank 0 says ", size_));
    } else if (!job_.addresses[rank].empty()) {
      Reject(PLAIT_ERROR_MISMATCH, Cat("two processes claim rank ", rank, ", at ",
                                       job_.addresses[rank], " and ", address));
    } else {
      job_.addresses[rank] = address;
      relays_[rank] = relay;
      Debug(Cat("rank ", rank, " has checked in from ", address));
    }
  }

  // A program that gives its own ranks may join processes that no one launcher started.
  bool IsAnotherJob(std::string_view job_id, bool from_environment) const {
    const Launch& own = request_.launch;
    return job_id != own.job_id &&
           ((!job_id.empty() && !own.job_id.empty()) || (from_environment && own.from_environment));
  }

  // This job goes on.
  void TurnAway(LinkId link, std::string_view job_id) {
    hub_.Send(link,
              Encode(FromDesk::kFailed, PLAIT_ERROR_MISMATCH,
                     Cat("another job is starting at the same store: its id is ",
                         Quote(request_.launch.job_id), ", and this rank's is ", Quote(job_id),
                         "; give each job its own port or file or, if they are meant to be one, ",
                         "the same PLAIT_JOB_ID")));
  }

  void OnEnd(LinkId id, const Link& link) override {
    if (const std::optional<Refusal> refusal = Refusal::Of(link)) Note(*refusal);
    const auto guest = guests_.extract(id);
    if (guest.empty()) return;
    if (link.reach() != Reach::kOwnUser) {
      away_.emplace(guest.mapped(), Clock::now() + kReturnPatience);
    } else {
      Reject(PLAIT_ERROR_PEER_LOST, Cat("rank ", guest.mapped(), " died during start-up"));
    }
  }

  Time OnTick(Time now) override {
    Time wake = kNever;
    for (const auto& [rank, until] : away_) {
      if (now < until) {
        wake = std::min(wake, until);
      } else {
        Reject(PLAIT_ERROR_PEER_LOST, Cat("rank ", rank, " died during start-up, or was cut off"));
      }
    }
    return wake;
  }

  void TimeOut(uint64_t timeout_ms) {
    std::vector<int> missing;
    std::string hint;
    for (int rank = 1; rank < size_; ++rank) {
      const bool had_its_turn = ParentOf(rank) == 0 || ready_.contains(ParentOf(rank));
      const bool silent = (had_its_turn && !ready_.contains(rank)) || away_.contains(rank);
      if (distributing_ ? !silent : !job_.addresses[rank].empty()) continue;
      missing.push_back(rank);
      if (const auto refused = refused_.find(rank); refused != refused_.end() && !distributing_) {
        hint = Cat("; rank 0 turned rank ", rank, " away: ", refused->second.reason);
      }
    }
    if (missing.empty()) return;
    const bool confined = request_.launch.hosts == HostCount::kUnknown &&
                          !request_.secret.chosen() && MasterHost() == "localhost";
    if (confined && hint.empty() && hub_.address().loopback() && !distributing_) {
      hint = "; for ranks on other hosts, set MASTER_ADDR to this host's, or set PLAIT_JOB_SECRET";
    }
    Reject(PLAIT_ERROR_TIMEOUT, Cat("timed out after ", timeout_ms, " ms: ", NameRanks(missing),
                                    distributing_ ? " did not respond" : " never arrived", hint));
  }

  void RejectLoopback(int rank, uint64_t far_rank) {
    Reject(PLAIT_ERROR_INVALID,
           Cat("rank ", rank, " is set to listen on loopback, but ranks 0 and ", far_rank,
               " are on different hosts; give interface= a network that they share"));
  }

  void Reject(plait_status status, const std::string& message) {
    if (!failure_) failure_.emplace(status, message);
  }

  JoinRequest& request_;
  int size_;
  // A store's server may remember refusals from before this join.
  Time opened_ = Clock::now() - kLinger;
  Job job_;
  std::vector<std::string> relays_;
  std::map<LinkId, int> guests_;
  int check_ins_ = 0;
  std::set<int> ready_;
  std::map<int, Time> away_;
  std::map<int, Refusal> refused_;
  std::optional<int> far_rank_;
  std::optional<Address> next_host_;
  bool distributing_ = false;
  std::optional<std::string> verdict_;
  std::optional<Error> failure_;
  Hub hub_;
};

}  // namespace

Job Lead(JoinRequest& request) {
  // A desk that has moved stays open, to say so to the ranks that had already reached it.
  std::list<Desk> desks;
  for (Address host = FirstHost(request);; host = desks.back().next_host()) {
    if (std::optional<Job> job = desks.emplace_back(request, host).Run()) return *std::move(job);
  }
}

}  // namespace plait::core
