#include "plugins/gloo/stream.h"

#include <algorithm>

#include "plugins/boundary/threads.h"
#include "plugins/gloo/system_limits.h"

namespace plait::gloo_plugin {
namespace {

constexpr std::chrono::milliseconds kEchoPatience{1000};

}  // namespace

Stream::Stream(Pairs& pairs, int peer, News& news)
    : peer_(peer),
      news_(news),
      in_(pairs.Wrap(inbox_.get(), sizeof(Window))),
      out_(pairs.Wrap(outbox_.get(), sizeof(Window))),
      own_echo_(pairs.Wrap(nullptr, 0)),
      peers_echo_(pairs.Wrap(nullptr, 0)) {}

Stream::~Stream() {
  in_->abortWaitRecv();
  if (listener_.joinable()) listener_.join();
}

void Stream::Open() {
  try {
    listener_ = plugin::StartThread("plait-gloo-peer", [this] { Listen(); });
  } catch (const std::exception& error) {
    throw Explain("listen to rank " + std::to_string(peer_), error, PLAIT_ERROR_LIMIT);
  }
  own_echo_->send(peer_, kEchoSlot);
  while (posted_ < kWindow) PostReceive();
  Send(0, 0);
}

void Stream::PostReceive() {
  in_->recv(peer_, kFrameSlot, posted_ % kWindow * sizeof(Frame), sizeof(Frame));
  ++posted_;
}

void Stream::Listen() {
  // A failure can overtake the news of the last frames, so it counts only when it repeats.
  for (int failures = 0; failures < 2;) {
    try {
      if (!in_->waitRecv(kForever)) return;
      failures = 0;
      ++arrived_;
      news_.Tell();
    } catch (const std::exception& error) {
      failure_ = error.what();
      ++failures;
    }
  }
  failed_ = true;
  news_.Tell();
}

void Stream::Send(size_t body_bytes, uint64_t eager_received) {
  // The frame that was here has been read, so Gloo has counted it. Its count is an int.
  if (sent_ >= kWindow) out_->waitSend(kForever);
  Frame& frame = (*outbox_)[sent_ % kWindow];
  frame.frames_read = reported_ = read_;
  frame.eager_received = eager_received;
  frame.body_bytes = body_bytes;
  out_->send(peer_, kFrameSlot, sent_++ % kWindow * sizeof(Frame),
             offsetof(Frame, body) + body_bytes);
}

void Stream::AskForEcho() {
  if (peer_is_open_) peers_echo_->recv(peer_, kEchoSlot);
}

void Stream::AwaitEcho() {
  if (peer_is_open_) peers_echo_->waitRecv(kEchoPatience);
}

const Frame* Stream::Front() {
  if (read_ == arrived_) return nullptr;
  const Frame& frame = (*inbox_)[read_ % kWindow];
  peer_is_open_ = true;
  read_by_peer_ = std::clamp(frame.frames_read, read_by_peer_, sent_);
  return &frame;
}

void Stream::Pop() noexcept {
  ++read_;
  try {
    PostReceive();
  } catch (const std::exception&) {
    return;  // The frames that came before the failure can still be read.
  }
}

}  // namespace plait::gloo_plugin
