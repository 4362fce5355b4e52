// The client of a TCP store. Each call borrows a connection, so that a wait delays no other call.
#include <thread>
#include <utility>
#include <vector>

#include "core/os/backoff.h"
#include "core/os/process.h"
#include "core/settings/settings.h"
#include "core/store/tcp_protocol.h"
#include "core/store/tcp_server.h"
#include "plait/mutex.hpp"

namespace plait::core {
namespace {

class TcpStore : public Store {
 public:
  TcpStore(HostPort name, const StoreSettings& settings)
      : name_(std::move(name)),
        timeout_ms_(settings.timeout_ms),
        dial_once_(settings.dial_once),
        credentials_(StoreCredentials(settings.secret, settings.dialer)) {
    if (settings.serve) {
      server_ = TcpServer::Serve(name_, settings);
      name_.port = server_->address().host_port().port;
    } else if (name_.port == 0) {
      Fail(PLAIT_ERROR_INVALID, "cannot connect to port 0 of ", Quote(name_.host),
           "; use the port that the serving process picked");
    }
    Connect(server_ ? std::vector{server_->address()} : Resolve());
  }

  std::string url() const override { return "tcp://" + name_.ToString(); }
  std::optional<Address> route() const override {
    if (!server_) return Address::RouteTo(address_->host_port());
    // A server on every address still prefers the one that it is known by.
    const std::vector<Address> addresses = Address::Resolve({name_.host, 0});
    const auto own = std::ranges::find_if(addresses, &Address::own);
    return own != addresses.end() && !own->wildcard() ? *own : Address::OfInterface("127.0.0.1");
  }
  std::vector<AuthFailure> auth_failures() const override {
    return server_ ? server_->auth_failures() : std::vector<AuthFailure>();
  }

 private:
  // Under Kubernetes a name exists only once its pod runs. Elsewhere an unknown one is a mistake.
  std::vector<Address> Resolve() const {
    const bool may_appear = !server_ && Environment("KUBERNETES_SERVICE_HOST");
    for (const Time deadline = After(timeout_ms_);; std::this_thread::sleep_for(kNameLookupPause)) {
      try {
        return Address::Resolve(name_);
      } catch (const Error& error) {
        if (may_appear && dial_once_) Fail(PLAIT_ERROR_TIMEOUT, error.what());
        if (!may_appear || Clock::now() >= deadline) throw;
      }
    }
  }

  void Connect(const std::vector<Address>& addresses) {
    const Time deadline = After(timeout_ms_);
    Backoff backoff(deadline);
    std::string problem = "it does not answer";
    do {
      std::optional<std::string> mismatch;
      for (const Address& address : addresses) {
        Link link(address, credentials_);
        if (link.AwaitHandshake(std::min(deadline, Clock::now() + kStoreDialTimeout))) {
          address_ = address;
          const MutexLock lock(mutex_);
          idle_.push_back(std::move(link));
          return;
        }
        link.ThrowIfLocalFault();
        if (link.close_reason() != CloseReason::kNone) problem = link.Explain();
        if (IsMismatch(link.close_reason())) mismatch = problem;
      }
      if (mismatch) Fail(PLAIT_ERROR_MISMATCH, "cannot use the store at ", url(), ": ", *mismatch);
    } while (!dial_once_ && backoff.Pause());
    if (dial_once_) Fail(PLAIT_ERROR_PEER_LOST, "cannot reach the store: ", problem);
    Fail(PLAIT_ERROR_TIMEOUT, "cannot reach the store at ", url(), " after ", timeout_ms_,
         " ms: ", problem, "; check that its server, usually rank 0, has started",
         addresses.front().loopback() ? ", and on this host, since the address is loopback" : "");
  }

  Link Borrow() {
    const MutexLock lock(mutex_);
    while (!idle_.empty()) {
      Link link = std::move(idle_.back());
      idle_.pop_back();
      // An idle link is readable only if it has been closed, as by a proxy.
      if (!AwaitReady(link.fd(), POLLIN, Clock::now())) return link;
    }
    return {*address_, credentials_};
  }

  StoreReply Perform(const StoreRequest& request) override {
    const bool waits = request.verb == Verb::kWait;
    const Time end = After(waits ? request.timeout_ms : timeout_ms_);
    const Time deadline = waits && end != kNever ? end + kStoreWaitMargin : end;
    StoreRequest rest = request;
    Backoff backoff(deadline);
    for (int broken_dials = 0;; rest.timeout_ms = TimeoutUntil(end)) {
      Link link = Borrow();
      link.Send(EncodeRequest(rest));
      if (const std::optional<std::string> reply = link.AwaitFrame(deadline)) {
        const MutexLock lock(mutex_);
        idle_.push_back(std::move(link));
        return DecodeReply(*reply);
      }
      link.ThrowIfLocalFault();
      broken_dials = link.authenticated() ? 0 : broken_dials + 1;
      // A request that changes the store may have been carried out, unless it was never sent.
      const bool repeatable = !link.authenticated() || (link.kind() != LinkKind::kUnix &&
                                                        (waits || rest.verb == Verb::kGet));
      if (IsTransient(link.close_reason()) && repeatable && broken_dials < kMaxBrokenStoreDials &&
          backoff.Pause()) {
        continue;
      }
      Fail(link.close_reason() == CloseReason::kNone ? PLAIT_ERROR_TIMEOUT : PLAIT_ERROR_PEER_LOST,
           "lost the store at ", url(), ": ", link.Explain());
    }
  }

  ClockKeeper clock_keeper_;
  HostPort name_;
  uint64_t timeout_ms_;
  bool dial_once_;
  Credentials credentials_;
  std::shared_ptr<TcpServer> server_;
  std::optional<Address> address_;
  Mutex mutex_;
  std::vector<Link> idle_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Store> OpenTcpStore(const HostPort& address, const StoreSettings& settings) {
  return std::make_shared<TcpStore>(address, settings);
}

}  // namespace plait::core
