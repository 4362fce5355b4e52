// How every rank but 0 joins. Rank 0's part is in desk.cc.
#include <utility>

#include "core/net/hub.h"
#include "core/operation/traits.h"
#include "core/os/backoff.h"
#include "core/os/process.h"
#include "core/rendezvous/join_protocol.h"
#include "core/rendezvous/mover.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

// How long a ticket's address may stay silent before the store is read again.
constexpr auto kDialPatience = 2s;
// How long the desk has to explain why a relay failed.
constexpr auto kExplanationPatience = 500ms;
// How often a rank that waits for a relay listens for the desk.
constexpr auto kListenPause = 50ms;
// How long a rank tries to get back to the desk after its TCP connection broke.
constexpr auto kRedialPatience = 1s;

// Gives the list to each rank that asks, once it has it.
class Relay final : Hub::Handler {
 public:
  Relay(const Address& host, const Credentials& credentials) : hub_(host) {
    hub_.Start(credentials, *this);
  }
  ~Relay() { hub_.Stop(); }

  const Address& address() const { return hub_.address(); }
  void Supply(const std::vector<std::string>& addresses) {
    const auto lock = hub_.Lock();
    list_ = Encode(addresses);
    for (const LinkId link : waiting_) hub_.Send(link, *list_);
  }

 private:
  void OnFrame(LinkId link, std::string_view /*frame*/) override {
    list_ ? hub_.Send(link, *list_) : waiting_.push_back(link);
  }
  void OnEnd(LinkId /*id*/, const Link& /*link*/) override {}

  std::optional<std::string> list_;
  std::vector<LinkId> waiting_;
  Hub hub_;
};

// One visit to a desk that has proved itself.
class Guest {
 public:
  Guest(const JoinRequest& request, const Ticket& ticket, Link desk)
      : request_(request),
        job_{ticket.job},
        credentials_(JoinCredentials(request, ticket.job)),
        desk_address_(ticket.desk),
        desk_(std::move(desk)) {
    try {
      check_in_ = Listen(ticket);
    } catch (const Error& error) {
      // Or the others would wait for this rank until their deadline.
      ReportTrouble(error.status(), Cat("cannot join: ", error.what()));
      throw;
    }
    desk_.Send(check_in_);
  }

  // Nothing if the desk has moved.
  std::optional<Job> Run() {
    for (;;) {
      const std::string answer = AwaitAnswer();
      Reader reader(answer);
      switch (reader.Number<FromDesk>()) {
        case FromDesk::kList:
          Adopt(reader.Strings());
          break;
        case FromDesk::kFetch:
          Fetch(Address::Parse(reader.Bytes()));
          break;
        case FromDesk::kGo:
          if (job_.addresses.empty()) Reader::Malformed();
          job_.key = reader.Bytes();
          return job_;
        case FromDesk::kMoved:
          return std::nullopt;
        case FromDesk::kFailed: {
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
  std::string Listen(const Ticket& ticket) {
    const bool as_given =
        request_.host.loopback() ? request_.host_is_fixed : !ticket.desk.loopback();
    const Address host = as_given ? request_.host : Address::RouteTo(ticket.desk.host_port());
    const Launch& launch = request_.launch;
    const auto [rank, size] = launch.place;
    if (rank != 0 && rank <= ParentOf(size - 1)) relay_.emplace(host, credentials_);
    return Encode(ToDesk::kCheckIn, rank, size, launch.job_id, launch.from_environment,
                  request_.listen(host).ToString(), relay_ ? relay_->address().ToString() : "",
                  !ticket.desk.loopback() && ticket.host != HostIdentity());
  }

  void ReportTrouble(plait_status status, const std::string& predicate) {
    desk_.Send(
        Encode(ToDesk::kTrouble, status, Cat("rank ", request_.launch.place.rank, " ", predicate)));
  }

  std::string AwaitAnswer() {
    std::optional<std::string> answer = std::exchange(early_answer_, std::nullopt);
    if (!answer) answer = desk_.AwaitFrame(request_.deadline);
    while (!answer && Redial()) answer = desk_.AwaitFrame(request_.deadline);
    if (!answer) {
      desk_.Send(Encode(ToDesk::kGiveUp, request_.timeout_ms));
      answer = desk_.AwaitFrame(Clock::now() + 1s);
    }
    if (answer) return *answer;
    if (desk_.ending() != Ending::kNone) {
      Fail(PLAIT_ERROR_PEER_LOST, "rank 0 died during start-up",
           desk_.reach() == Reach::kOwnUser ? "" : ", or was cut off");
    }
    Fail(PLAIT_ERROR_TIMEOUT, "timed out after ", request_.timeout_ms, " ms: rank 0 is silent");
  }

  // A proxy may close a connection that waits long for the last rank.
  bool Redial() {
    if (!IsBreak(desk_.ending()) || desk_.reach() == Reach::kOwnUser) return false;
    const Time give_up = Clock::now() + kRedialPatience;
    Backoff backoff(give_up);
    do {
      Link link(desk_address_, credentials_);
      if (link.AwaitProof(give_up)) {
        desk_ = std::move(link);
        desk_.Send(check_in_);
        if (!job_.addresses.empty()) desk_.Send(Encode(ToDesk::kReady));
        return true;
      }
      if (!IsBreak(link.ending())) break;
    } while (backoff.Pause());
    return false;
  }

  void Adopt(std::vector<std::string> addresses) {
    if (std::ssize(addresses) != request_.launch.place.size) Reader::Malformed();
    job_.addresses = std::move(addresses);
    if (relay_) relay_->Supply(job_.addresses);
    desk_.Send(Encode(ToDesk::kReady));
  }

  void Fetch(const Address& relay) {
    Link parent(relay, credentials_);
    parent.CheckOwnSide();
    parent.Send(Encode(request_.launch.place.rank));
    // At the deadline, the desk knows best who is missing.
    while (Clock::now() < request_.deadline && desk_.ending() == Ending::kNone) {
      if (const std::optional<std::string> list = parent.AwaitFrame(Clock::now() + kListenPause)) {
        return Adopt(Reader(*list).Strings());
      }
      const bool ended = parent.ending() != Ending::kNone;
      early_answer_ = desk_.AwaitFrame(Clock::now() + (ended ? kExplanationPatience : 1ms));
      if (early_answer_) return;
      if (ended) break;
    }
    if (parent.ending() == Ending::kNone) return;
    // The desk notices if the relay died. If only this connection broke, checking in anew fetches.
    if (parent.proven()) {
      if (parent.reach() != Reach::kOwnUser) desk_.Send(check_in_);
      return;
    }
    ReportTrouble(PLAIT_ERROR_PEER_LOST,
                  Cat("cannot reach rank ", ParentOf(request_.launch.place.rank), " at ",
                      relay.ToString(), ": ", parent.Explain()));
  }

  const JoinRequest& request_;
  Job job_;
  Credentials credentials_;
  Address desk_address_;
  Link desk_;
  std::string check_in_;
  std::optional<std::string> early_answer_;
  std::optional<Relay> relay_;
};

Job Follow(JoinRequest& request) {
  std::string problem = "it has left no entry in the store";
  Backoff backoff(request.deadline);
  do {
    std::optional<std::string> ticket;
    try {
      if (request.store->Wait(Ticket::Key(request.name), TimeoutUntil(request.deadline))) {
        ticket = request.store->Get(Ticket::Key(request.name));
      }
    } catch (const Error& error) {
      if (error.status() != PLAIT_ERROR_PEER_LOST || !request.reopen) throw;
      request.store = request.reopen();
    }
    if (!ticket) continue;
    if (std::optional<Job> job = CheckIn(request, *ticket, problem)) return *job;
  } while (backoff.Pause());
  Fail(PLAIT_ERROR_TIMEOUT, "timed out after ", request.timeout_ms,
       " ms: rank 0 has not arrived at ",
       request.store->url().empty() ? "the caller's store" : request.store->url(), "; ", problem);
}

}  // namespace

std::optional<Job> CheckIn(const JoinRequest& request, std::string_view text,
                           std::string& problem) {
  std::optional<Ticket> ticket;
  try {
    ticket = Ticket::Decode(text);
  } catch (const Error&) {
    problem = "the store's entry for it cannot be read";
    return std::nullopt;
  }
  Link desk(ticket->desk, JoinCredentials(request, ticket->job));
  if (desk.AwaitProof(std::min(request.deadline, Clock::now() + kDialPatience))) {
    return Guest(request, *ticket, std::move(desk)).Run();
  }
  desk.CheckOwnSide();
  // The realm matched, so this is the ticket's own desk, and no later try would go better.
  if (desk.ending() == Ending::kWrongSecret) {
    Fail(PLAIT_ERROR_MISMATCH, "cannot join the rank 0 at ", ticket->desk.ToString(), ": ",
         desk.Explain());
  }
  problem = Cat("the store says that it is at ", ticket->desk.ToString(), ", but ", desk.Explain(),
                ". The entry may be left from an earlier job",
                ticket->desk.loopback() ? "" : ", or a firewall may block that port");
  if (request.launch.place.rank != 0) AskToMove(request, *ticket);
  return std::nullopt;
}

Caller CallerOf(std::string_view name, const Launch& launch) {
  return {Mix(Mix(Hash(name), Hash(launch.job_id)), launch.place.size),
          static_cast<uint64_t>(launch.place.rank)};
}

Job JoinJob(JoinRequest request) {
  const Place place = request.launch.place;
  if (place.size > 1) return place.rank == 0 ? Lead(request) : Follow(request);
  return {
      RandomId(), {request.listen(FirstHost(request)).ToString()}, RandomBytes(kSignatureBytes)};
}

}  // namespace plait::core
