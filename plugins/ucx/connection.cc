#include "plugins/ucx/connection.h"

#include <cstring>
#include <utility>

#include "plugins/boundary/host.h"
#include "plugins/ucx/contexts.h"

namespace plait::ucx {
namespace {

// A letter is a status in one byte, and then a worker's address or why there is none.
std::string MakeLetter(plait_status status, const std::string& text) {
  return static_cast<char>(status) + text;
}

plait_status LimitOrLoss(plait_status status) {
  return status == PLAIT_ERROR_LIMIT ? status : PLAIT_ERROR_PEER_LOST;
}

}  // namespace

Connection::Connection(Station& station, Contact contact, std::function<void()> on_failure)
    : station_(station), contact_(std::move(contact)), on_failure_(std::move(on_failure)) {}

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
    station_.packet = std::move(waiting_);
    if (status != UCS_OK) Fail(status);
    return ready();
  }
  if (!std::exchange(opened_, true) && near()) Introduce();
  if (!introducing() && !failure_) Connect();
  return ready();
}

void Connection::Introduce() {
  try {
    if (station_.near_workers_left-- <= 0) {
      throw Error(PLAIT_ERROR_LIMIT, "a rank has used its share of System V segments");
    }
    own_ = std::make_unique<Worker>(NearContext(), station_.epoll, station_.on_packet);
  } catch (const Error& error) {
    own_failure_ = error;
  }
  const std::string letter = own_ ? MakeLetter(PLAIT_OK, own_->address())
                                  : MakeLetter(own_failure_->status(), own_failure_->what());
  if (!station_.mailbox->Send(contact_.mailbox, letter)) {
    Fail(PLAIT_ERROR_PEER_LOST, "it is out of reach");
  }
  if (own_failure_ && !station_.main) Fail(own_failure_->status(), own_failure_->what());
}

void Connection::OnLetter(std::string letter) {
  if (!letter_ && !letter.empty()) letter_ = std::move(letter);
}

void Connection::Connect() {
  if (near() && (!own_ || letter_->front() != PLAIT_OK)) {
    const std::string why = own_ ? letter_->substr(1) : own_failure_->what();
    if (!station_.main) {
      return Fail(LimitOrLoss(letter_->front()), "the peer could not make a UCX worker: " + why);
    }
    // Both ranks know that one lacks a worker, so both turn to the network.
    plugin::host->log(PLAIT_LOG_DEBUG, ("ucx reaches a near peer by network: " + why).c_str());
    own_.reset();
    contact_.mailbox.clear();
  }
  const ucp_err_handler_cb_t on_error = [](void* self, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Connection*>(self)->Fail(status);
  };
  // A peer that began a handshake, and then went, leaves half an endpoint until the next progress.
  // UCX 1.13 would return that one, and crash on its first use.
  if (on_fabric()) station_.main->Settle();
  try {
    endpoint_ = near() ? own_->Connect(std::string_view(*letter_).substr(1), {on_error, this})
                       : station_.main->Connect(contact_.worker, {on_error, this});
  } catch (const Error& error) {
    Fail(LimitOrLoss(error.status()), error.what());
  }
}

void Connection::Send() {
  Packet& packet = *station_.packet;
  const PacketHeader header{contact_.token, static_cast<uint32_t>(station_.rank),
                            static_cast<uint32_t>(packet.bytes())};
  std::memcpy(packet.head.data(), &header, sizeof(header));
  void* const request = Worker::Send(endpoint_, packet);
  if (UCS_PTR_IS_PTR(request)) {
    request_ = request;
    packet.Detach();
    waiting_ = std::move(station_.packet);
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
  if (near()) endpoint_ = nullptr;
  own_.reset();
}

void Connection::Cut() {
  if (endpoint_ != nullptr) station_.main->Cut(std::exchange(endpoint_, nullptr));
}

}  // namespace plait::ucx
