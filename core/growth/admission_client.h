// A party's connection to a listening group's AdmissionServer, wherever that is by now.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/growth/join_point.h"
#include "core/growth/protocol.h"
#include "core/membership/bootstrap.h"
#include "core/settings/settings.h"

namespace plait::core {

class AdmissionClient {
 public:
  // `check` is called now and then during a wait, and throws to end it.
  AdmissionClient(JoinPoint point, int wanted, Deadline deadline, std::function<void()> check);

  // The server's next frame. A kWelcome may come at any time: it is from a new server, with which
  // the exchange starts again. Throws at the deadline, or if no server could admit this party.
  std::string Receive();
  void Send(std::string_view frame) { server_->Send(frame); }
  // The members now count on this party, so for a moment it stays even past its deadline.
  void StayForOffer() { stay_until_ = Clock::now() + 2 * kNewcomerReplyWait; }
  // Makes the next Receive look for a server again.
  void Disconnect();

  // Of the server that was last reached.
  const AdmissionRecord& record() const { return *record_; }
  // Whether it is this user's, on this host.
  bool is_local() const { return server_->kind() == LinkKind::kUnix; }
  // What a timeout should say, if it comes before the next frame.
  void ExplainWait(std::string problem) { problem_ = std::move(problem); }

 private:
  void Connect();
  // Waits up to `patience` for the store to have one.
  std::optional<AdmissionRecord> ReadRecord(Clock::duration patience);
  bool Dial(const AdmissionRecord& record);
  void ServeIfNobodyDoes();
  void StopServingInVain();
  void CheckDeadline() const;

  const JoinPoint point_;
  const int wanted_;
  const Deadline deadline_;
  const std::function<void()> check_;
  std::shared_ptr<Store> store_;
  Time store_seen_ = Clock::now();
  Time serve_until_ = kNever;
  Time stay_until_;
  struct {
    std::string record;
    std::string problem;
    Time redial_at;
  } ended_;  // The last server that closed, or was not there.
  std::optional<AdmissionRecord> record_;
  std::optional<Link> server_;
  std::string problem_;
};

}  // namespace plait::core
