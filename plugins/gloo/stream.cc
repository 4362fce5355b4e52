#include "plugins/gloo/stream.h"

#include <algorithm>

#include "plugins/boundary/threads.h"
#include "plugins/gloo/system_limits.h"

namespace plait::gloo_plugin {
namespace {

constexpr std::chrono::milliseconds kEchoTimeout{1000};

}  // namespace

Stream::Stream(Pairs& pairs, int peer, Notifier& notifier)
    : peer_(peer),
      notifier_(notifier),
      in_(pairs.Wrap(inbox_.get(), sizeof(Window))),
      out_(pairs.Wrap(outbox_.get(), sizeof(Window))),
      own_echo_(pairs.Wrap(nullptr, 0)),
      peers_echo_(pairs.Wrap(nullptr, 0)) {}

Stream::~Stream() {
  in_->abortWaitRecv();
  if (waiter_.joinable()) waiter_.join();
}

void Stream::Open() {
  try {
    waiter_ = plugin::StartThread("plait-gloo-peer", [this] { WaitForFrames(); });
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

void Stream::WaitForFrames() {
  // A failure can overtake the completions of the last frames, so it counts only when it repeats.
  for (int failures = 0; failures < 2;) {
    try {
      if (!in_->waitRecv(kForever)) return;
      failures = 0;
      ++arrived_;
      notifier_.Notify();
    } catch (const std::exception& error) {
      failure_ = error.what();
      ++failures;
    }
  }
  failed_ = true;
  notifier_.Notify();
}

void Stream::Send(size_t body_bytes, uint64_t eager_received) {
  // Never blocks, since the peer has read the frame that was here. It keeps Gloo's count of
  // completed sends, an int, from overflowing.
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
  if (peer_is_open_) peers_echo_->waitRecv(kEchoTimeout);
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
