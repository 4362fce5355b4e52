#include "plugins/ucx/connection.h"

#include <cstring>
#include <utility>

#include "plugins/boundary/host.h"
#include "plugins/ucx/contexts.h"

namespace plait::ucx {
namespace {

plait_status LimitOrLoss(plait_status status) {
  return status == PLAIT_ERROR_LIMIT ? status : PLAIT_ERROR_PEER_LOST;
}

}  // namespace

bool Connection::can_advance() const {
  if (failure_) return false;
  if (request_ != nullptr) return lib.ucp_request_check_status(request_) != UCS_INPROGRESS;
  return !introducing();
}

bool Connection::Advance() {
  if (!can_advance()) return false;
  if (request_ != nullptr) {
    const ucs_status_t status = lib.ucp_request_check_status(request_);
    lib.ucp_request_free(std::exchange(request_, nullptr));
    shared_.packet = std::move(waiting_);
    if (status != UCS_OK) Fail(status);
    return ready();
  }
  if (!std::exchange(opened_, true) && local()) Introduce();
  if (!introducing() && !failure_) Connect();
  return ready();
}

void Connection::Introduce() {
  try {
    if (shared_.local_workers_left-- <= 0) {
      throw Error(PLAIT_ERROR_LIMIT, "a rank has used its share of System V segments");
    }
    own_ = std::make_unique<Worker>(LocalContext(), shared_.epoll, shared_.on_packet);
  } catch (const Error& error) {
    own_failure_ = error;
  }
  // An introduction is a status in one byte, and then a worker's address or why there is none.
  std::string introduction(1, static_cast<char>(own_ ? PLAIT_OK : own_failure_->status()));
  introduction += own_ ? own_->address() : own_failure_->what();
  if (!shared_.mailbox->Send(contact_.mailbox, introduction)) {
    Fail(PLAIT_ERROR_PEER_LOST, "the peer is out of reach");
  }
  if (own_failure_ && !shared_.main) Fail(own_failure_->status(), own_failure_->what());
}

void Connection::OnIntroduction(std::string introduction) {
  if (!introduction_ && !introduction.empty()) introduction_ = std::move(introduction);
}

void Connection::Connect() {
  if (local() && (!own_ || introduction_->front() != PLAIT_OK)) {
    const std::string why = own_ ? introduction_->substr(1) : own_failure_->what();
    if (!shared_.main) {
      return Fail(LimitOrLoss(introduction_->front()),
                  "the peer could not make a UCX worker: " + why);
    }
    // Both ranks know that one lacks a worker, so both turn to the network.
    plugin::host->log(PLAIT_LOG_DEBUG, ("ucx reaches a local peer by network: " + why).c_str());
    own_.reset();
    contact_.mailbox.clear();
  }
  const ucp_err_handler_cb_t on_error = [](void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Connection*>(self)->Fail(status);
  };
  // A peer that began a handshake, and then went, leaves half an endpoint until the next progress.
  // UCX 1.13 would return that one, and crash on its first use.
  if (on_fabric()) shared_.main->Drain();
  try {
    endpoint_ = local()
                    ? own_->Connect(std::string_view(*introduction_).substr(1), {on_error, this})
                    : shared_.main->Connect(contact_.worker, {on_error, this});
  } catch (const Error& error) {
    Fail(LimitOrLoss(error.status()), error.what());
  }
}

void Connection::Send() {
  Packet& packet = *shared_.packet;
  const PacketHeader header{contact_.token, static_cast<uint32_t>(shared_.rank),
                            static_cast<uint32_t>(packet.bytes())};
  std::memcpy(packet.head.data(), &header, sizeof(header));
  void* const request = Worker::Send(endpoint_, packet);
  if (UCS_PTR_IS_PTR(request)) {
    request_ = request;
    packet.Detach();
    waiting_ = std::move(shared_.packet);
  } else if (request != nullptr) {
    Fail(UCS_PTR_STATUS(request));
  }
}

void Connection::Fail(plait_status status, const std::string& why) {
  if (failure_) return;
  failure_.emplace(status, why);
  on_failure_();
}

void Connection::Fail(ucs_status_t status) {
  const Error error = Explain(status, "reach the peer");
  Fail(LimitOrLoss(error.status()), error.what());
}

void Connection::Close() {
  if (request_ != nullptr) lib.ucp_request_free(std::exchange(request_, nullptr));
  if (local()) endpoint_ = nullptr;
  own_.reset();
}

void Connection::ForceClose() {
  if (endpoint_ != nullptr) shared_.main->ForceClose(std::exchange(endpoint_, nullptr));
}

}  // namespace plait::ucx
