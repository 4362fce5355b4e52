#include "core/growth/admission_client.h"

#include <algorithm>
#include <utility>

#include "core/os/backoff.h"
#include "core/os/process.h"
#include "core/settings/settings.h"

namespace plait::core {

AdmissionClient::AdmissionClient(JoinPoint point, int wanted, Deadline deadline,
                                 std::function<void()> check)
    : point_(std::move(point)), wanted_(wanted), deadline_(deadline), check_(std::move(check)) {}

std::string AdmissionClient::Receive() {
  for (Time reread_at = Clock::now() + kRepublishInterval;;) {
    if (!server_) Connect();
    const Time until =
        std::max(stay_until_, std::min(deadline_.at, Clock::now() + kRendezvousPollInterval));
    std::optional<std::string> frame = server_->AwaitFrame(until);
    stay_until_ = {};
    if (frame) return *std::move(frame);
    CheckDeadline();
    if (server_->close_reason() != CloseReason::kNone) {
      Disconnect();
    } else if (Clock::now() >= reread_at) {
      // The members may have gone on without the rank 0 that holds this connection.
      const std::string problem = problem_;
      const std::optional<AdmissionRecord> latest = ReadRecord(0s);
      if (latest && latest->Text() != record_->Text()) Disconnect();
      problem_ = problem;
      reread_at = Clock::now() + kRepublishInterval;
    }
  }
}

void AdmissionClient::Disconnect() {
  server_.reset();
  ended_ = {record_->Text(),
            "its rank 0 closed the connection, and no other has followed; the job may have ended",
            Clock::now() + kClosedServerPause};
}

void AdmissionClient::Connect() {
  for (Backoff backoff(deadline_.at);; backoff.Pause()) {
    const std::optional<AdmissionRecord> record = ReadRecord(kRendezvousPollInterval);
    if (record && Dial(*record)) return;
    CheckDeadline();
    store_ ? StopServingInVain() : ServeIfNobodyDoes();
  }
}

std::optional<AdmissionRecord> AdmissionClient::ReadRecord(Clock::duration patience) {
  const std::string key = ListeningKey(point_.name);
  std::optional<std::string> text;
  try {
    if (!store_)
      store_ = point_.Open(TimeoutUntil(std::min(deadline_.at, After(kStoreDialTimeout / 1ms))));
    if (patience == 0s || store_->Wait(key, patience / 1ms)) text = store_->Get(key);
    store_seen_ = Clock::now();
  } catch (const Error& error) {
    const bool may_return =
        error.status() == PLAIT_ERROR_PEER_LOST || error.status() == PLAIT_ERROR_TIMEOUT;
    if (!may_return) throw;
    store_.reset();
    // A try that the deadline cut short says less than the one before it.
    if (problem_.empty() || Clock::now() < deadline_.at) problem_ = error.what();
    return std::nullopt;
  }
  problem_ = Cat("no group listens there as ", Quote(point_.name));
  try {
    if (text) return AdmissionRecord::Decode(*text);
  } catch (const Error&) {
    problem_ = "the store's entry for it cannot be read";
  }
  return std::nullopt;
}

bool AdmissionClient::Dial(const AdmissionRecord& record) {
  // The port of a server that has ended may pass to a plugin, which takes any caller for its peer.
  if (record.Text() == ended_.record && Clock::now() < ended_.redial_at) {
    problem_ = ended_.problem;
    return false;
  }
  Link server(record.address, record.credentials(point_.secret));
  if (server.AwaitHandshake(std::min(deadline_.at, Clock::now() + kRendezvousDialTimeout))) {
    server.Send(Encode(FromParty::kHello, wanted_));
    server_ = std::move(server);
    record_ = record;
    problem_ = "its rank 0 is silent";
    return true;
  }
  server.ThrowIfLocalFault();
  const CloseReason reason = server.close_reason();
  if (reason == CloseReason::kWrongSecret || reason == CloseReason::kOtherVersion) {
    Fail(PLAIT_ERROR_MISMATCH, "cannot join the rank 0 at ", record.address.ToString(), ": ",
         server.Explain());
  }
  if (record.address.loopback() && record.host != HostIdentity()) {
    Fail(PLAIT_ERROR_UNAVAILABLE, "the group listens on another host's loopback; give its ranks ",
         "the option interface=, or a tcp:// address that other hosts can reach");
  }
  problem_ = Cat("the store says that its rank 0 is at ", record.address.ToString(), ", but ",
                 server.Explain(), ". The job may have ended",
                 record.address.loopback() ? "" : ", or a firewall may block that port");
  if (reason == CloseReason::kRefused || reason == CloseReason::kStranger) {
    ended_ = {record.Text(), problem_, Clock::now() + kEndedServerPause};
  }
  return false;
}

// The address may name this very host, whose members are all lost. Then the survivors' rank 0 comes
// here with its record. Only a replacement of rank 0 serves: any other newcomer may be earlier than
// the job, and would take the port that the job needs to start.
void AdmissionClient::ServeIfNobodyDoes() {
  if (!point_.url.tcp || wanted_ != 0) return;
  if (Clock::now() < store_seen_ + kAbandonedStoreWait) return;
  store_seen_ = Clock::now();
  try {
    JoinPoint here = point_;
    here.Locate();
    if (!here.names_this_host || here.serve_at->loopback()) return;
    store_ = here.Serve();
    serve_until_ = Clock::now() + kServeInVainLimit;
  } catch (const Error& error) {
    Debug(Cat("cannot serve ", point_.ToString(), ": ", error.what()));
  }
}

// A member on this host may only have been between two epochs, and now want the port back.
void AdmissionClient::StopServingInVain() {
  if (Clock::now() < serve_until_) return;
  store_.reset();
  serve_until_ = kNever;
  store_seen_ = Clock::now() + kRepublishInterval;
}

void AdmissionClient::CheckDeadline() const {
  check_();
  if (Clock::now() >= deadline_.at) {
    Fail(PLAIT_ERROR_TIMEOUT, "timed out after ", deadline_.timeout_ms, " ms: ", problem_);
  }
}

}  // namespace plait::core
