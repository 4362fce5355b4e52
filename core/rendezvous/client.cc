// How every rank but 0 joins. Rank 0's part is in server.cc.
#include <utility>

#include "core/net/hub.h"
#include "core/operation/traits.h"
#include "core/os/backoff.h"
#include "core/os/process.h"
#include "core/rendezvous/move_request.h"
#include "core/rendezvous/protocol.h"
#include "core/settings/settings.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

// Passes the list of addresses on to this rank's children in the tree, once this rank has it.
class Relay final : public Hub {
 public:
  Relay(const Address& host, const Credentials& credentials) : Hub(host) { Start(credentials); }
  ~Relay() { Stop(); }

  void Supply(const std::vector<std::string>& addresses) {
    const MutexLock lock(mutex);
    list_ = Encode(addresses);
    for (const LinkId link : waiting_) SendFrame(link, *list_);
  }

 private:
  void OnFrame(LinkId link, std::string_view /*frame*/) override PLAIT_REQUIRES(mutex) {
    list_ ? SendFrame(link, *list_) : waiting_.push_back(link);
  }

  std::optional<std::string> list_ PLAIT_GUARDED_BY(mutex);
  std::vector<LinkId> waiting_ PLAIT_GUARDED_BY(mutex);
};

// One attempt to join, over an authenticated link to the server.
class RendezvousClient {
 public:
  RendezvousClient(const JoinRequest& request, const ServerRecord& record, Link server)
      : request_(request),
        job_{record.job},
        credentials_(JoinCredentials(request, record.job)),
        server_address_(record.address),
        server_(std::move(server)) {
    try {
      check_in_ = Listen(record);
    } catch (const Error& error) {
      // Tell rank 0, or the others would wait for this rank until their deadline.
      ReportError(error.status(), Cat("cannot join: ", error.what()));
      throw;
    }
    server_.Send(check_in_);
  }

  // Returns nothing if the server has moved.
  std::optional<Job> Run() {
    for (;;) {
      const std::string answer = AwaitAnswer();
      Reader reader(answer);
      switch (reader.Number<FromServer>()) {
        case FromServer::kList:
          AcceptList(reader.Strings());
          break;
        case FromServer::kFetch:
          Fetch(Address::Parse(reader.Bytes()));
          break;
        case FromServer::kGo:
          if (job_.addresses.empty()) Reader::Malformed();
          job_.key = reader.Bytes();
          return job_;
        case FromServer::kMoved:
          return std::nullopt;
        case FromServer::kFailed: {
          const auto status = reader.Number<plait_status>();
          Fail(KnownFailure(status), reader.Bytes());
        }
        default:
          Reader::Malformed();
      }
    }
  }

 private:
  // Opens this rank's listeners, and returns the check-in that names them.
  std::string Listen(const ServerRecord& record) {
    const bool as_given =
        request_.host.loopback() ? request_.host_is_fixed : !record.address.loopback();
    const Address host = as_given ? request_.host : Address::RouteTo(record.address.host_port());
    const Launch& launch = request_.launch;
    const auto [rank, size] = launch.place;
    if (rank != 0 && rank <= ParentOf(size - 1)) relay_.emplace(host, credentials_);
    return Encode(ToServer::kCheckIn, rank, size, launch.job_id, launch.from_environment,
                  request_.listen(host).ToString(), relay_ ? relay_->address().ToString() : "",
                  !record.address.loopback() && record.host != HostIdentity());
  }

  void ReportError(plait_status status, const std::string& what) {
    server_.Send(
        Encode(ToServer::kError, status, Cat("rank ", request_.launch.place.rank, " ", what)));
  }

  std::string AwaitAnswer() {
    std::optional<std::string> answer = std::exchange(early_answer_, std::nullopt);
    if (!answer) answer = server_.AwaitFrame(request_.deadline);
    while (!answer && Redial()) answer = server_.AwaitFrame(request_.deadline);
    if (!answer) {
      server_.Send(Encode(ToServer::kGiveUp, request_.timeout_ms));
      answer = server_.AwaitFrame(Clock::now() + kGiveUpReplyWait);
    }
    if (answer) return *answer;
    if (server_.close_reason() != CloseReason::kNone) {
      Fail(PLAIT_ERROR_PEER_LOST, "rank 0 died during start-up",
           server_.kind() == LinkKind::kUnix ? "" : ", or was cut off");
    }
    Fail(PLAIT_ERROR_TIMEOUT, "timed out after ", request_.timeout_ms, " ms: rank 0 is silent");
  }

  // A proxy may close a connection that waits long for the last rank.
  bool Redial() {
    if (!IsTransient(server_.close_reason()) || server_.kind() == LinkKind::kUnix) return false;
    const Time give_up = Clock::now() + kRendezvousReconnectTimeout;
    Backoff backoff(give_up);
    do {
      Link link(server_address_, credentials_);
      if (link.AwaitHandshake(give_up)) {
        server_ = std::move(link);
        server_.Send(check_in_);
        if (!job_.addresses.empty()) server_.Send(Encode(ToServer::kReady));
        return true;
      }
      if (!IsTransient(link.close_reason())) break;
    } while (backoff.Pause());
    return false;
  }

  void AcceptList(std::vector<std::string> addresses) {
    if (std::ssize(addresses) != request_.launch.place.size) Reader::Malformed();
    job_.addresses = std::move(addresses);
    if (relay_) relay_->Supply(job_.addresses);
    server_.Send(Encode(ToServer::kReady));
  }

  void Fetch(const Address& relay) {
    Link parent(relay, credentials_);
    parent.ThrowIfLocalFault();
    parent.Send(Encode(request_.launch.place.rank));
    // At the deadline, the server knows best who is missing.
    while (Clock::now() < request_.deadline && server_.close_reason() == CloseReason::kNone) {
      if (const std::optional<std::string> list =
              parent.AwaitFrame(Clock::now() + kRendezvousPollInterval)) {
        return AcceptList(Reader(*list).Strings());
      }
      const bool ended = parent.close_reason() != CloseReason::kNone;
      early_answer_ = server_.AwaitFrame(Clock::now() + (ended ? kRelayFailureCauseWait : 1ms));
      if (early_answer_) return;
      if (ended) break;
    }
    if (parent.close_reason() == CloseReason::kNone) return;
    // The server notices a relay's death. If only this link broke, a new check-in fetches again.
    if (parent.authenticated()) {
      if (parent.kind() != LinkKind::kUnix) server_.Send(check_in_);
      return;
    }
    ReportError(PLAIT_ERROR_PEER_LOST,
                Cat("cannot reach rank ", ParentOf(request_.launch.place.rank), " at ",
                    relay.ToString(), ": ", parent.Explain()));
  }

  const JoinRequest& request_;
  Job job_;
  Credentials credentials_;
  Address server_address_;
  Link server_;
  std::string check_in_;
  std::optional<std::string> early_answer_;
  std::optional<Relay> relay_;
};

bool IsListening(const JoinRequest& request) {
  try {
    return request.store->Wait(ListeningKey(request.name), 1);
  } catch (const Error&) {
    return false;
  }
}

Job JoinAsClient(JoinRequest& request) {
  std::string problem = "it has left no entry in the store";
  Backoff backoff(request.deadline);
  do {
    std::optional<std::string> record;
    try {
      if (request.store->Wait(ServerRecord::Key(request.name), TimeoutUntil(request.deadline))) {
        record = request.store->Get(ServerRecord::Key(request.name));
      }
    } catch (const Error& error) {
      if (error.status() != PLAIT_ERROR_PEER_LOST || !request.reopen) throw;
      request.store = request.reopen();
    }
    if (!record) continue;
    if (std::optional<Job> job = CheckIn(request, *record, problem)) return *job;
  } while (backoff.Pause());
  if (IsListening(request))
    problem += ". A group of that name has listened there: to enter it, call join";
  Fail(PLAIT_ERROR_TIMEOUT, "timed out after ", request.timeout_ms,
       " ms: rank 0 has not arrived at ",
       request.store->url().empty() ? "the caller's store" : request.store->url(), "; ", problem);
}

}  // namespace

std::optional<Job> CheckIn(const JoinRequest& request, std::string_view text,
                           std::string& problem) {
  std::optional<ServerRecord> record;
  try {
    record = ServerRecord::Decode(text);
  } catch (const Error&) {
    problem = "the store's entry for it cannot be read";
    return std::nullopt;
  }
  Link server(record->address, JoinCredentials(request, record->job));
  if (server.AwaitHandshake(std::min(request.deadline, Clock::now() + kRendezvousDialTimeout))) {
    return RendezvousClient(request, *record, std::move(server)).Run();
  }
  server.ThrowIfLocalFault();
  // The realm matched, so this is the record's own server, and no later try would go better.
  if (server.close_reason() == CloseReason::kWrongSecret) {
    Fail(PLAIT_ERROR_MISMATCH, "cannot join the rank 0 at ", record->address.ToString(), ": ",
         server.Explain());
  }
  problem = Cat("the store says that it is at ", record->address.ToString(), ", but ",
                server.Explain(), ". The entry may be left from an earlier job",
                record->address.loopback() ? "" : ", or a firewall may block that port");
  if (request.launch.place.rank != 0) AskToMove(request, *record);
  return std::nullopt;
}

// Kubeflow, for one, tells rank 0 alone that it is at "localhost". But so do most programs for one
// host, which must stay on loopback, and which have no reason to choose a secret.
bool ServesEverywhere(const StoreUrl& url, const Launch& launch, const Secret& secret) {
  const bool spans_hosts = launch.hosts == HostCount::kSeveral ||
                           (launch.hosts == HostCount::kUnknown && secret.chosen());
  return spans_hosts && url.tcp && url.tcp->host == "localhost";
}

std::optional<Address> RouteToJob(const Launch& launch, const Store* store) {
  if (store != nullptr) {
    if (std::optional<Address> route = store->route()) return route;
  }
  const std::optional<std::string> host = MasterHost();
  try {
    if (host && launch.hosts != HostCount::kOne) return Address::RouteTo({*host, 0});
  } catch (const Error& error) {
    // The join finds the ranks' routes to each other.
    Debug(error.what());
  }
  return std::nullopt;
}

DialerId DialerIdOf(std::string_view name, const Launch& launch) {
  return {Mix(Mix(Hash(name), Hash(launch.job_id)), launch.place.size),
          static_cast<uint64_t>(launch.place.rank)};
}

Job JoinJob(JoinRequest request) {
  const Place place = request.launch.place;
  if (place.size > 1) return place.rank == 0 ? ServeRendezvous(request) : JoinAsClient(request);
  return {
      RandomId(), {request.listen(FirstHost(request)).ToString()}, RandomBytes(kSignatureBytes)};
}

}  // namespace plait::core
