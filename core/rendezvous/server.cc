// Rank 0's rendezvous server, at which the others check in.
#include <list>
#include <map>
#include <set>
#include <utility>
#include <variant>

#include "core/net/hub.h"
#include "core/net/shortage.h"
#include "core/operation/traits.h"
#include "core/os/process.h"
#include "core/rendezvous/move_request.h"
#include "core/rendezvous/protocol.h"
#include "core/settings/settings.h"

namespace plait::core {
namespace {

class RendezvousServer final : Hub {
 public:
  RendezvousServer(JoinRequest& request, const Address& host)
      : Hub(host),
        request_(request),
        size_(request.launch.place.size),
        addresses_(size_),
        relays_(size_) {
    addresses_[0] = request.listen(host).ToString();
    Start(JoinCredentials(request, job_id_));
  }
  ~RendezvousServer() { Stop(); }

  // Returns the job, or else the address on which another server must take over.
  std::variant<Job, Address> Run() {
    Publish();
    AwaitClients();
    MutexLock lock(mutex);
    if (!next_host_ && !failure_) Distribute(lock);
    const bool had_move_requests = remote_rank_ || !auth_failures_.empty();
    lock.unlock();

    // Clean up before any rank hears the result, or its next join could find these keys.
    request_.store->Remove(ServerRecord::Key(request_.name));
    if (!next_host_) {
      if (had_move_requests) {
        request_.store->Remove(MoveRequest::Key(request_.name));
        request_.store->Remove(MoveRequest::RefusalKey(request_.name));
      }
      request_.store.reset();
    }

    lock.lock();
    result_ = next_host_ ? Encode(FromServer::kMoved)
              : failure_ ? Encode(FromServer::kFailed, failure_->status(), failure_->what())
                         : Encode(FromServer::kGo, key_);
    for (const auto& [link, rank] : clients_) SendFrame(link, *result_);
    if (next_host_) return *next_host_;
    if (failure_) Fail(failure_->status(), failure_->what());
    return Job{job_id_, addresses_, key_};
  }

 private:
  void Publish() {
    const std::string key = ServerRecord::Key(request_.name);
    const std::string record = ServerRecord{job_id_, address(), HostIdentity()}.Text();
    std::optional<std::string> old;
    while (!request_.store->CompareSet(key, old, record)) {
      old = request_.store->Get(key);
      // If the old record's owner is a live rank 0 of this job, checking in fails both as
      // duplicates.
      std::string problem;
      if (old) CheckIn(request_, *old, problem);
      if (Clock::now() >= request_.deadline) {
        Fail(PLAIT_ERROR_TIMEOUT, "cannot replace the store's key ", Quote(key));
      }
    }
  }

  bool AllCheckedIn() const PLAIT_REQUIRES(mutex) { return check_ins_ + 1 >= size_; }

  void AwaitClients() {
    MutexLock lock(mutex);
    const auto settled = [&]() PLAIT_REQUIRES(mutex) {
      return failure_ || next_host_ || AllCheckedIn();
    };
    while (!Await(lock, std::min(request_.deadline, Clock::now() + kRendezvousPollInterval),
                  settled)) {
      if (Clock::now() >= request_.deadline) {
        TimeOut(request_.timeout_ms);
        break;
      }
      lock.unlock();
      const MoveLookup lookup =
          address().loopback() ? LookForMoveRequest(request_, job_id_) : MoveLookup{};
      const std::vector<AuthFailure> at_store = request_.store->auth_failures();
      lock.lock();
      if (lookup.move) Move(*lookup.move);
      if (lookup.auth_failure) NoteAuthFailure(*lookup.auth_failure);
      for (const AuthFailure& auth_failure : at_store) NoteAuthFailure(auth_failure);
      CheckAuthFailures();
      if (const auto shortage = LastingShortage()) SetFailure(PLAIT_ERROR_LIMIT, *shortage);
    }
    if (failure_ && failure_->status() != PLAIT_ERROR_TIMEOUT) {
      Await(lock, std::min(request_.deadline, Clock::now() + kRendezvousLinger),
            [&]() PLAIT_REQUIRES(mutex) { return AllCheckedIn(); });
    }
  }

  void Move(const MoveRequest& move) PLAIT_REQUIRES(mutex) {
    const std::optional<Address> host = NetworkHost(request_, move);
    if (request_.host_is_fixed && request_.host.loopback()) {
      FailForLoopback(0, move.dialer.rank);
    } else if (!host) {
      SetFailure(PLAIT_ERROR_INVALID,
                 Cat("rank ", move.dialer.rank, " is on another host, and rank 0 has no route to ",
                     "its addresses (", Join(move.addresses), "); set interface="));
    } else if (!failure_) {
      next_host_ = host;
    }
  }

  void NoteAuthFailure(const AuthFailure& auth_failure) PLAIT_REQUIRES(mutex) {
    const bool may_be_ours =
        auth_failure.dialer.job == DialerIdOf(request_.name, request_.launch).job &&
        std::cmp_less(auth_failure.dialer.rank, size_) && auth_failure.time >= opened_;
    // On one host every rank comes from one launcher, with one secret.
    if (!may_be_ours || request_.launch.hosts == HostCount::kOne) return;
    auth_failures_.emplace(auth_failure.dialer.rank, auth_failure);
  }

  void CheckAuthFailures() PLAIT_REQUIRES(mutex) {
    for (const auto& [rank, auth_failure] : auth_failures_) {
      if (addresses_[rank].empty() && Clock::now() >= auth_failure.time + kAuthFailureGrace) {
        SetFailure(PLAIT_ERROR_MISMATCH,
                   Cat("rank 0 turned rank ", rank, " away: ", auth_failure.reason));
      }
    }
  }

  void Distribute(MutexLock& lock) PLAIT_REQUIRES(mutex) {
    for (int rank = 0; remote_rank_ && rank < size_; ++rank) {
      if (Address::Parse(addresses_[rank]).loopback()) return FailForLoopback(rank, *remote_rank_);
    }
    distributing_ = true;
    for (const auto& [link, rank] : clients_) SendList(link, rank);
    if (!Await(lock, std::max(request_.deadline, Clock::now() + kRendezvousLinger),
               [&]() PLAIT_REQUIRES(mutex) {
                 return failure_ ||
                        (std::ssize(ready_) + 1 == size_ && reconnect_deadlines_.empty());
               })) {
      TimeOut(request_.timeout_ms);
    }
  }

  void SendList(LinkId link, int rank) PLAIT_REQUIRES(mutex) {
    SendFrame(link, ParentOf(rank) == 0 ? Encode(FromServer::kList, addresses_)
                                        : Encode(FromServer::kFetch, relays_[ParentOf(rank)]));
  }

  void OnFrame(LinkId link, std::string_view frame) override PLAIT_REQUIRES(mutex) {
    Reader reader(frame);
    const auto kind = reader.Number<ToServer>();
    if (kind == ToServer::kCheckIn) return OnCheckIn(link, reader);
    if (kind == ToServer::kError) {
      const plait_status status = KnownFailure(reader.Number<plait_status>());
      return SetFailure(status, std::string(reader.Bytes()));
    }
    const auto client = clients_.find(link);
    if (client == clients_.end()) Reader::Malformed();
    if (kind == ToServer::kReady) ready_.insert(client->second);
    if (kind == ToServer::kGiveUp) TimeOut(reader.Number());
  }

  void OnCheckIn(LinkId link, Reader& reader) PLAIT_REQUIRES(mutex) {
    const int rank = reader.Index(kMaxRanks);
    const int size = reader.Index(kMaxRanks + 1);
    const std::string_view job_id = reader.Bytes();
    const bool from_environment = reader.Number<bool>();
    const std::string address = Address::Parse(reader.Bytes()).ToString();
    const std::string_view relay = reader.Bytes();
    const bool remote = reader.Number<bool>();
    if (rank >= size) Reader::Malformed();
    if (IsAnotherJob(request_.launch, {{}, from_environment, std::string(job_id)})) {
      return RejectOtherJob(link, job_id);
    }

    const bool reconnects = rank < size_ && addresses_[rank] == address;
    if (result_)
      return SendFrame(link, reconnects || failure_ ? *result_ : Encode(FromServer::kMoved));
    if (reconnects) {
      std::erase_if(clients_, [&](const auto& client) { return client.second == rank; });
      clients_[link] = rank;
      reconnect_deadlines_.erase(rank);
      if (distributing_ && !ready_.contains(rank)) SendList(link, rank);
      return;
    }
    clients_[link] = rank;
    ++check_ins_;
    if (remote) remote_rank_ = rank;
    if (size != size_) {
      SetFailure(PLAIT_ERROR_MISMATCH,
                 Cat("rank ", rank, " says that the size is ", size, " but rank 0 says ", size_));
    } else if (!addresses_[rank].empty()) {
      SetFailure(PLAIT_ERROR_MISMATCH, Cat("two processes claim rank ", rank, ", at ",
                                           addresses_[rank], " and ", address));
    } else {
      addresses_[rank] = address;
      relays_[rank] = relay;
      Debug(Cat("rank ", rank, " has checked in from ", address));
    }
  }

  // Fails only that client. This job goes on.
  void RejectOtherJob(LinkId link, std::string_view job_id) PLAIT_REQUIRES(mutex) {
    SendFrame(link,
              Encode(FromServer::kFailed, PLAIT_ERROR_MISMATCH,
                     Cat("another job is starting at the same store: its id is ",
                         Quote(request_.launch.job_id), ", and this rank's is ", Quote(job_id),
                         "; give each job its own port or file or, if they are meant to be one, ",
                         "the same PLAIT_JOB_ID")));
  }

  void OnClose(LinkId id, const Link& link) override PLAIT_REQUIRES(mutex) {
    if (const std::optional<AuthFailure> auth_failure = AuthFailure::Of(link))
      NoteAuthFailure(*auth_failure);
    const auto client = clients_.extract(id);
    if (client.empty()) return;
    if (link.kind() != LinkKind::kUnix) {
      reconnect_deadlines_.emplace(client.mapped(), Clock::now() + kRendezvousReconnectTimeout);
    } else {
      SetFailure(PLAIT_ERROR_PEER_LOST, Cat("rank ", client.mapped(), " died during start-up"));
    }
  }

  Time OnTick(Time now) override PLAIT_REQUIRES(mutex) {
    Time wake = kNever;
    for (const auto& [rank, until] : reconnect_deadlines_) {
      if (now < until) {
        wake = std::min(wake, until);
      } else {
        SetFailure(PLAIT_ERROR_PEER_LOST,
                   Cat("rank ", rank, " died during start-up, or was cut off"));
      }
    }
    return wake;
  }

  void TimeOut(uint64_t timeout_ms) PLAIT_REQUIRES(mutex) {
    std::vector<int> missing;
    std::string hint;
    for (int rank = 1; rank < size_; ++rank) {
      const bool list_was_available = ParentOf(rank) == 0 || ready_.contains(ParentOf(rank));
      const bool silent =
          (list_was_available && !ready_.contains(rank)) || reconnect_deadlines_.contains(rank);
      if (distributing_ ? !silent : !addresses_[rank].empty()) continue;
      missing.push_back(rank);
      if (const auto refused = auth_failures_.find(rank);
          refused != auth_failures_.end() && !distributing_) {
        hint = Cat("; rank 0 turned rank ", rank, " away: ", refused->second.reason);
      }
    }
    if (missing.empty()) return;
    const bool stayed_on_loopback = request_.launch.hosts == HostCount::kUnknown &&
                                    !request_.secret.chosen() && MasterHost() == "localhost";
    if (stayed_on_loopback && hint.empty() && address().loopback() && !distributing_) {
      hint = "; for ranks on other hosts, set MASTER_ADDR to this host's, or set PLAIT_JOB_SECRET";
    }
    SetFailure(PLAIT_ERROR_TIMEOUT,
               Cat("timed out after ", timeout_ms, " ms: ", NameRanks(missing),
                   distributing_ ? " did not respond" : " never arrived", hint));
  }

  void FailForLoopback(int rank, uint64_t remote_rank) PLAIT_REQUIRES(mutex) {
    SetFailure(PLAIT_ERROR_INVALID,
               Cat("rank ", rank, " is set to listen on loopback, but ranks 0 and ", remote_rank,
                   " are on different hosts; give interface= a network that they share"));
  }

  void SetFailure(plait_status status, const std::string& message) PLAIT_REQUIRES(mutex) {
    if (!failure_) failure_.emplace(status, message);
  }

  JoinRequest& request_;
  const int size_;
  const uint64_t job_id_ = RandomId();
  const std::string key_ = RandomBytes(kSignatureBytes);
  // A store's server may remember failures from before this join.
  const Time opened_ = Clock::now() - kRendezvousLinger;
  std::optional<Address> next_host_;                            // Only Run's thread uses this.
  std::vector<std::string> addresses_ PLAIT_GUARDED_BY(mutex);  // Empty until the rank checks in.
  std::vector<std::string> relays_ PLAIT_GUARDED_BY(mutex);
  std::map<LinkId, int> clients_ PLAIT_GUARDED_BY(mutex);
  int check_ins_ PLAIT_GUARDED_BY(mutex) = 0;
  std::set<int> ready_ PLAIT_GUARDED_BY(mutex);
  std::map<int, Time> reconnect_deadlines_ PLAIT_GUARDED_BY(mutex);
  std::map<int, AuthFailure> auth_failures_ PLAIT_GUARDED_BY(mutex);
  std::optional<int> remote_rank_ PLAIT_GUARDED_BY(mutex);  // Any rank on another host.
  bool distributing_ PLAIT_GUARDED_BY(mutex) = false;
  std::optional<std::string> result_ PLAIT_GUARDED_BY(mutex);  // The last frame to each client.
  std::optional<Error> failure_ PLAIT_GUARDED_BY(mutex);
};

}  // namespace

Job ServeRendezvous(JoinRequest& request) {
  // A server that has moved stays open, to say so to the ranks that had already reached it.
  std::list<RendezvousServer> servers;
  std::variant<Job, Address> outcome = FirstHost(request);
  while (const Address* host = std::get_if<Address>(&outcome)) {
    outcome = servers.emplace_back(request, *host).Run();
  }
  return std::get<Job>(std::move(outcome));
}

}  // namespace plait::core
