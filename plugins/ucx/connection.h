// The connection to one peer, which takes packets one at a time.
//
// Remote peers share the main worker, so each costs one descriptor over TCP. That is safe because
// UCX never holds a user's buffer, so that no TCP connection ever has to be cut.
//
// All senders to a worker share one queue in shared memory, and one that dies or stops while it
// writes there blocks the queue for good. So two ranks on one host, local peers, each make a worker
// for the other alone, and send its address to the other's mailbox, in an introduction.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "plugins/ucx/shared_state.h"

namespace plait::ucx {

class Connection {
 public:
  // `on_failure` may run inside UCX, and runs at most once.
  Connection(SharedState& shared, Contact contact, std::function<void()> on_failure)
      : shared_(shared), contact_(std::move(contact)), on_failure_(std::move(on_failure)) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // Takes the next step, if it can. Returns whether Send may be called.
  bool Prepare() { return ready() || Advance(); }
  // Fills in the header of the shared packet and sends it. Nothing refers to its tail afterwards.
  void Send();
  void OnIntroduction(std::string introduction);
  // Records the first failure.
  void Fail(plait_status status, const std::string& why);
  void Fail(ucs_status_t status);
  // Comes before the main worker goes. It destroys a local peer's worker, and leaves a remote
  // peer's endpoint unused.
  void Close();
  // Closes the endpoint by force, which makes UCX let go of zero-copy sends and receives.
  void ForceClose();

  bool ready() const { return endpoint_ != nullptr && request_ == nullptr && !failure_; }
  // Whether Prepare could take a step now.
  bool can_advance() const;
  bool introducing() const { return opened_ && local() && !introduction_ && !failure_; }
  bool sending() const { return request_ != nullptr && !failure_; }
  bool local() const { return !contact_.mailbox.empty(); }
  bool on_fabric() const { return !local() && shared_.on_fabric; }
  bool on_tcp() const { return !local() && !on_fabric(); }
  size_t packet_bytes() const {
    return local() ? kLocalPacketBytes : on_fabric() ? kFabricPacketBytes : kTcpPacketBytes;
  }
  const std::optional<Error>& failure() const { return failure_; }
  ucp_ep_h endpoint() const { return endpoint_; }
  Worker* own_worker() const { return own_.get(); }

 private:
  bool Advance();
  void Introduce();
  void Connect();

  SharedState& shared_;
  Contact contact_;
  std::function<void()> on_failure_;
  bool opened_ = false;
  std::unique_ptr<Packet> waiting_;  // Outlives the worker that may still read it.
  std::unique_ptr<Worker> own_;
  std::optional<Error> own_failure_;         // Why there is no own worker.
  std::optional<std::string> introduction_;  // The peer's.
  ucp_ep_h endpoint_ = nullptr;
  void* request_ = nullptr;  // For `waiting_`.
  std::optional<Error> failure_;
};

}  // namespace plait::ucx
