#include "plugins/ucx/link.h"

#include <algorithm>
#include <new>
#include <utility>

#include "plugins/ucx/contexts.h"

namespace plait::ucx {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// What a peer sent before it left may still be arriving when its endpoint fails.
constexpr auto kDrainPatience = 200ms;
// How long UCX has to let go of a severed link's buffers.
constexpr auto kSeverPatience = 1s;

// Another look at shared memory costs far less than a trip through the core.
constexpr int kLooksPerPoll = 16;

constexpr uint32_t kWithCallback = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;

}  // namespace

Link::Link(Station& station, int peer, std::string address, Route route)
    : station_(station), peer_(peer), address_(std::move(address)), route_(route) {}

void Link::Open() {
  opened_ = true;
  try {
    if (route_ != Route::kShared) {
      own_ = std::make_unique<Worker>(route_ == Route::kNear ? NearContext() : station_.context,
                                      station_.epoll);
    }
  } catch (const Error& error) {
    // No task here need be waiting, so the peer is told too, by an empty introduction.
    host->log(PLAIT_LOG_WARNING, error.what());
    Break(error.what(), error.status());
  }
  if (route_ == Route::kNear) {
    if (!station_.mailbox->Send(address_, own_ ? own_->address() : "")) Break("it is out of reach");
    return;
  }
  introducer_ = Connect(*station_.main, address_);
  // Kept here, since the message may outlast the worker that it names.
  address_ = own_ ? own_->address() : "";
  Introduce(introducer_, Tag::kIntroduction, address_);
}

void Link::Introduce(ucp_ep_h endpoint, ucp_tag_t kind, std::string_view text) {
  if (endpoint == nullptr) return;
  introduction_ = lib.ucp_tag_send_nbx(endpoint, text.data(), text.size(),
                                       kind | Tag::From(station_.rank), &kPlain);
  if (!UCS_PTR_IS_PTR(introduction_)) Note(std::exchange(introduction_, nullptr));
}

void Link::OnIntroduction(std::string address) {
  if (!opened_) Open();
  if (route_ != Route::kShared && address.empty()) {
    Break("it could not make a UCX worker; see its output");
  }
  if (!their_address_) their_address_ = std::move(address);
}

// UCX 1.13 ends the process if a connection fails while the handshake that large messages need is
// waiting to be sent, or answered. So it is made at once, while both ways are open and empty: for a
// near peer by connecting, and for a far one by a synchronous message, once each has heard from the
// other on that connection.
bool Link::ContinueConnecting() {
  if (!connecting() || !their_address_ ||
      (introduction_ != nullptr && lib.ucp_request_check_status(introduction_) == UCS_INPROGRESS)) {
    return false;
  }
  Note(std::exchange(introduction_, nullptr));
  if (status_ != PLAIT_OK) return true;
  if (route_ == Route::kNear) {
    endpoint_ = Connect(*own_, *their_address_);
  } else if (route_ == Route::kShared) {
    Adopt(introducer_, Tag::kIntroduction);
  } else if (greeter_ == nullptr) {
    greeter_ = Connect(*own_, *their_address_);
    Introduce(greeter_, Tag::kGreeting, "");
    return true;
  } else {
    if (!own_->Discard(Tag::kGreeting | Tag::From(peer_), Tag::kAllBits)) return false;
    Adopt(greeter_, Tag::kGreeting);
  }
  for (const plait_task* task : std::exchange(unsent_, {})) Send(*task);
  return true;
}

void Link::Adopt(ucp_ep_h& endpoint, ucp_tag_t kind) {
  endpoint_ = std::exchange(endpoint, nullptr);
  Note(lib.ucp_tag_send_sync_nbx(endpoint_, nullptr, 0, kind | Tag::From(station_.rank), &kPlain));
}

void Link::Note(void* request) {
  const ucs_status_t status =
      UCS_PTR_IS_PTR(request) ? lib.ucp_request_check_status(request) : UCS_PTR_STATUS(request);
  if (UCS_PTR_IS_PTR(request)) lib.ucp_request_free(request);
  if (status < UCS_OK) Break(lib.ucs_status_string(status));
}

ucp_ep_h Link::Connect(const Worker& from, std::string_view address) {
  const ucp_err_handler_cb_t on_error = [](void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Link*>(self)->Break(lib.ucs_status_string(status));
  };
  // A peer that asked to connect, and then went, leaves half an endpoint until the next progress.
  // UCX 1.13 would return that one, and crash on its first use.
  station_.stirred |= from.Settle();
  try {
    return from.Connect(address, {on_error, this});
  } catch (const Error& error) {
    Break(error.what());
    return nullptr;
  }
}

void Link::Break(const std::string& why, plait_status status) {
  if (status_ != PLAIT_OK) return;
  status_ = status;
  why_ = why;
  review_at_ = Clock::now() + kDrainPatience;
}

void Link::Send(const plait_task& task) {
  if (!opened_) Open();
  if (status_ != PLAIT_OK) return Fail(task);
  if (endpoint_ == nullptr) return unsent_.push_back(&task);
  owes_peer_ = true;
  Transfer& transfer = Track(task);
  ucp_request_param_t params;
  params.op_attr_mask = kWithCallback;
  params.user_data = &transfer;
  params.cb.send = [](void* request, ucs_status_t status, void* data) {
    Transfer& sent = *static_cast<Transfer*>(data);
    sent.link->OnDone(sent, request, status, 0);
  };
  Posted(transfer, lib.ucp_tag_send_nbx(endpoint_, task.input, BytesOf(task),
                                        Tag::Of(task) | Tag::From(station_.rank), &params));
}

void Link::Receive(const plait_task& task) {
  // Without an endpoint of its own, this side could not cut a transfer that has begun.
  if (!opened_) Open();
  if (severed_) return Fail(task);
  // On a fabric, the sender of a large message waits for an acknowledgement.
  owes_peer_ |= route_ != Route::kNear && BytesOf(task) >= kLargeOnAFabric;
  Transfer& transfer = Track(task);
  ucp_request_param_t params;
  // A receive that completes at once does not report its length.
  params.op_attr_mask = kWithCallback | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
  params.user_data = &transfer;
  params.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t* info,
                      void* data) {
    Transfer& received = *static_cast<Transfer*>(data);
    const bool arrived = status == UCS_OK || status == UCS_ERR_MESSAGE_TRUNCATED;
    received.link->OnDone(received, request, arrived ? UCS_OK : status, arrived ? info->length : 0);
  };
  Posted(transfer, lib.ucp_tag_recv_nbx(worker().get(), task.output, BytesOf(task),
                                        Tag::Of(task) | Tag::From(peer_), Tag::kAllBits, &params));
}

bool Link::PollOwnWorker() {
  completed_ = false;
  bool moved = own_->Progress();
  if (route_ != Route::kNear) return moved;
  for (int look = 1; look < kLooksPerPoll && busy() && !completed_; ++look) {
    moved |= own_->Progress();
  }
  return moved;
}

Link::Transfer& Link::Track(const plait_task& task) {
  auto* const transfer = new (task.scratch) Transfer{&task, this, nullptr, nullptr, first_};
  if (first_ != nullptr) first_->previous = transfer;
  return *(posting_ = first_ = transfer);
}

void Link::Untrack(Transfer& transfer) {
  (transfer.previous != nullptr ? transfer.previous->next : first_) = transfer.next;
  if (transfer.next != nullptr) transfer.next->previous = transfer.previous;
}

void Link::Posted(Transfer& transfer, void* request) {
  if (posting_ == nullptr) {
    if (UCS_PTR_IS_PTR(request)) lib.ucp_request_free(request);
  } else if (UCS_PTR_IS_PTR(request)) {
    transfer.request = request;
    posting_ = nullptr;
  } else {
    OnDone(transfer, nullptr, UCS_PTR_STATUS(request), 0);
  }
}

void Link::OnDone(Transfer& transfer, void* request, ucs_status_t status, uint64_t bytes_sent) {
  if (posting_ == &transfer) {
    posting_ = nullptr;
  } else {
    lib.ucp_request_free(request);
  }
  Untrack(transfer);
  completed_ = true;
  const plait_task& task = *transfer.task;
  if (status == UCS_OK) {
    task.kind == PLAIT_SEND ? host->complete(&task, nullptr)
                            : CompleteReceive(task, peer_, bytes_sent);
  } else if (cancelling_ == &transfer) {
    CompleteWithFailure(task, PLAIT_ERROR_ABORTED, peer_, "cancelled");
  } else {
    Break(lib.ucs_status_string(status));
    Fail(task);
  }
}

void Link::Fail(const plait_task& task) const {
  CompleteWithFailure(task, status_, peer_, why_.c_str());
}

void Link::Cancel(const plait_task& task) {
  if (std::erase(unsent_, &task) != 0) {
    return CompleteWithFailure(task, PLAIT_ERROR_ABORTED, peer_, "cancelled");
  }
  if (task.kind != PLAIT_RECV) return;
  cancelling_ = static_cast<Transfer*>(task.scratch);
  // Takes effect, at once, only if no message has matched it.
  lib.ucp_request_cancel(worker().get(), cancelling_->request);
  cancelling_ = nullptr;
}

void Link::CancelReceives() {
  for (const Transfer* next = first_; next != nullptr;) {
    const Transfer& transfer = *std::exchange(next, next->next);
    if (transfer.task->kind == PLAIT_RECV) lib.ucp_request_cancel(worker().get(), transfer.request);
  }
}

void Link::FailUnsent() {
  for (const plait_task* task : std::exchange(unsent_, {})) Fail(*task);
}

void Link::Sever(plait_status status, const std::string& why) {
  if (std::exchange(severed_, true)) return;
  opened_ = true;
  status_ = status;
  why_ = why;
  review_at_ = Clock::now() + kSeverPatience;
  FailUnsent();
  CancelReceives();
  Note(std::exchange(introduction_, nullptr));
  int transfers = 0;
  for (const Transfer* at = first_; at != nullptr; at = at->next) ++transfers;
  if (endpoint_ != nullptr) {
    (own_ ? own_ : station_.main)->Cut(std::exchange(endpoint_, nullptr), transfers);
  }
  if (!own_) return;
  // The first poll lets go of a TCP connection, and a second could meet the peer's cut.
  route_ == Route::kTcp ? own_->FinishCuts(1) : own_->FinishCuts();
  if (greeter_ != nullptr) own_->Cut(std::exchange(greeter_, nullptr), 0);
  Disown();
  own_.reset();
  FailRemaining();
}

void Link::CutIntroducer() {
  if (introducer_ != nullptr) station_.main->Cut(std::exchange(introducer_, nullptr), 0);
}

void Link::Disown() {
  for (const Transfer* at = first_; at != nullptr; at = at->next) lib.ucp_request_free(at->request);
}

void Link::FailRemaining() {
  while (first_ != nullptr) Fail(*std::exchange(first_, first_->next)->task);
}

bool Link::Review(Clock::time_point now) {
  if (!needs_review() || now < review_at_) return true;
  if (severed_) return false;
  FailUnsent();
  CancelReceives();
  // What is left has begun, and will never end.
  if (busy()) Sever(status_, why_);
  return true;
}

void* Link::Flush() const {
  if (!owes_peer_ || endpoint_ == nullptr || status_ != PLAIT_OK) return nullptr;
  void* const request = lib.ucp_ep_flush_nbx(endpoint_, &kPlain);
  return UCS_PTR_IS_PTR(request) ? request : nullptr;
}

}  // namespace plait::ucx
