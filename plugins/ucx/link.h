// The transfers with one peer.
//
// On first use, the two ranks introduce themselves: through their mailboxes if they are on one
// host, and otherwise through their main workers.
//
// All senders to a UCP worker share one queue in shared memory, and one that dies or stops while it
// writes there blocks the queue for good. So two ranks on one host, near peers, each make a worker
// for the other alone, and the introduction carries its address.
//
// So do two ranks that talk over TCP. A connection that was cut with data unsent stays with its
// worker, and UCX uses it after freeing it if the peer cuts it too. So that worker goes with it.
#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "plugins/boundary/host.h"
#include "plugins/ucx/mailbox.h"
#include "plugins/ucx/worker.h"

namespace plait::ucx {

using Clock = std::chrono::steady_clock;

// A receive belongs to a worker and not to an endpoint, so the tag says whom a message is from.
struct Tag {
  static constexpr int kSourceShift = 32;
  static constexpr ucp_tag_t kSourceBits = ucp_tag_t{0xffffff} << kSourceShift;
  static constexpr ucp_tag_t kIntroduction = ucp_tag_t{1} << 63;
  static constexpr ucp_tag_t kGreeting = ucp_tag_t{1} << 62;
  static constexpr ucp_tag_t kAllBits = ~ucp_tag_t{0};

  static ucp_tag_t Of(const plait_task& task) { return ucp_tag_t{task.channel} << 56 | task.tag; }
  static ucp_tag_t From(int source) { return static_cast<ucp_tag_t>(source) << kSourceShift; }
  static int Source(ucp_tag_t tag) { return static_cast<int>((tag & kSourceBits) >> kSourceShift); }
};

enum class Route : uint8_t {
  kNear,    // Shared memory, between workers of the link's own.
  kTcp,     // Likewise, over TCP.
  kShared,  // Between the main workers. A fabric's worker pins too much memory to have many.
};

// What the links of one transport share.
struct Station {
  int rank;
  plugin::File epoll;
  ucp_context_h context = nullptr;  // The main worker's.
  std::unique_ptr<Worker> main;
  std::optional<Mailbox> mailbox;  // If there are near peers.
  bool stirred = false;            // A link has made progress that the transport has not seen.
};

class Link {
 public:
  // `address` is that of the peer's mailbox if it is near, and otherwise of its main worker.
  Link(Station& station, int peer, std::string address, Route route);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  void Send(const plait_task& task);
  void Receive(const plait_task& task);
  void Cancel(const plait_task& task);
  // Returns whether anything happened.
  bool PollOwnWorker();
  void OnIntroduction(std::string address);
  // Returns whether it could take a step.
  bool ContinueConnecting();

  // Fails its tasks, pending or new, as UCX lets go of them.
  void Sever(plait_status status, const std::string& why);
  // Only when the main worker will make no more progress, since its handshake may be unfinished.
  void CutIntroducer();
  // For when the main worker is about to go: detaches the tasks that UCX still holds. They may be
  // failed once it has gone.
  void Disown();
  void FailRemaining();
  // Acts on the passage of time. False if a severed link's tasks are overdue.
  bool Review(Clock::time_point now);
  // Null if it has nothing to flush; else a UCP request.
  void* Flush() const;

  // Null on the shared route, and until first use.
  const Worker* own_worker() const { return own_.get(); }
  bool severed() const { return severed_; }
  bool busy() const { return first_ != nullptr; }
  bool connecting() const { return endpoint_ == nullptr && status_ == PLAIT_OK; }
  bool needs_review() const { return review_at_ && (busy() || !unsent_.empty()); }

 private:
  // In a task's scratch, while UCX holds it.
  struct Transfer {
    const plait_task* task;
    Link* link;
    void* request;
    Transfer* previous;
    Transfer* next;
  };

  const Worker& worker() const { return own_ ? *own_ : *station_.main; }
  // These record a failure, and do not throw it.
  void Open();
  ucp_ep_h Connect(const Worker& from, std::string_view address);
  // Sends what `introduction_` then tracks.
  void Introduce(ucp_ep_h endpoint, ucp_tag_t kind, std::string_view text);
  // Makes it the link's endpoint, and begins its handshake.
  void Adopt(ucp_ep_h& endpoint, ucp_tag_t kind);
  // Of a message that nothing waits for: notes any failure so far, and frees the request.
  void Note(void* request);
  void Break(const std::string& why, plait_status status = PLAIT_ERROR_PEER_LOST);

  Transfer& Track(const plait_task& task);
  void Untrack(Transfer& transfer);
  void Posted(Transfer& transfer, void* request);
  void OnDone(Transfer& transfer, void* request, ucs_status_t status, uint64_t bytes_sent);
  void Fail(const plait_task& task) const;
  void CancelReceives();
  void FailUnsent();

  Station& station_;
  int peer_;
  std::string address_;
  Route route_;
  bool opened_ = false;
  bool owes_peer_ = false;
  bool severed_ = false;
  bool completed_ = false;
  std::unique_ptr<Worker> own_;
  ucp_ep_h introducer_ = nullptr;  // From the main worker. The shared route's endpoint, later.
  ucp_ep_h greeter_ = nullptr;     // From its own worker. The TCP route's endpoint, later.
  void* introduction_ = nullptr;
  std::optional<std::string> their_address_;  // Empty on the shared route.
  ucp_ep_h endpoint_ = nullptr;
  std::deque<const plait_task*> unsent_;
  Transfer* first_ = nullptr;
  Transfer* posting_ = nullptr;  // A callback may run before the call that posts it returns.
  const Transfer* cancelling_ = nullptr;
  plait_status status_ = PLAIT_OK;
  std::string why_;
  std::optional<Clock::time_point> review_at_;
};

}  // namespace plait::ucx
