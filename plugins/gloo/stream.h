// An ordered stream of small frames, each way, between this rank and one peer.
//
// Gloo moves a message only once its receive is posted, ends the process if it is too long for
// that, and reports completion only to a thread that blocks. So each side keeps a window of
// full-sized receives posted, with a thread to wait on them, and sends only into receives that it
// knows of.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <thread>

#include "plugins/boundary/threads.h"
#include "plugins/gloo/notifier.h"
#include "plugins/gloo/pairs.h"
#include "plugins/gloo/system_limits.h"

namespace plait::gloo_plugin {

// Gloo's collectives use the prefixes 1 to 8.
constexpr uint64_t kFrameSlot = uint64_t{0x40} << 56;
constexpr uint64_t kBulkSlot = uint64_t{0x41} << 56;
constexpr uint64_t kEchoSlot = uint64_t{0x42} << 56;

struct Frame {
  // One message of 64 KiB, with its record and the header of the core's mismatch check.
  static constexpr size_t kBodyBytes = (64 << 10) + 32 + 128;

  // Running totals of the frame's sender: the frames that it has read, and the cost of the eager
  // messages that it has received.
  uint64_t frames_read;
  uint64_t eager_received;
  uint64_t body_bytes;
  std::array<std::byte, kBodyBytes> body;
};

// Its functions are called with SIGPIPE blocked, and throw once the connection has failed.
class Stream {
 public:
  Stream(Pairs& pairs, int peer, Notifier& notifier)
      : peer_(peer),
        notifier_(notifier),
        in_(pairs.Wrap(inbox_.get(), sizeof(Window))),
        out_(pairs.Wrap(outbox_.get(), sizeof(Window))),
        own_echo_(pairs.Wrap(nullptr, 0)),
        peers_echo_(pairs.Wrap(nullptr, 0)) {}

  // The pair must be closed first.
  ~Stream() {
    in_->abortWaitRecv();
    if (waiter_.joinable()) waiter_.join();
  }

  // Comes before any other call. If it throws PLAIT_ERROR_LIMIT, the pair is untouched.
  void Open() {
    try {
      waiter_ = plugin::StartThread("plait-gloo-peer", [this] { WaitForFrames(); });
    } catch (const std::exception& error) {
      throw Explain("listen to rank " + std::to_string(peer_), error, PLAIT_ERROR_LIMIT);
    }
    own_echo_->send(peer_, kEchoSlot);
    while (posted_ < kWindow) PostReceive();
    Send(0, 0);
  }

  // One place in the window is kept for returning credit.
  bool can_send() const { return sent_ + 1 < read_by_peer_ + kWindow && peer_is_open_; }
  // The body of the next frame, to be filled while `can_send`. Sending leaves it as it is.
  std::span<std::byte> NextBody() { return (*outbox_)[sent_ % kWindow].body; }
  void Send(size_t body_bytes, uint64_t eager_received) {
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
  bool owes_credit() const {
    return read_ - reported_ >= kWindow / 2 && sent_ < read_by_peer_ + kWindow;
  }

  // Closing could discard what is still on its way, so this asks the peer's I/O thread for an echo.
  // These must be the last calls, since a wait that times out closes every pair.
  void AskForEcho() {
    if (peer_is_open_) peers_echo_->recv(peer_, kEchoSlot);
  }

  void AwaitEcho() {
    if (peer_is_open_) peers_echo_->waitRecv(kEchoTimeout);
  }

  // The oldest unread frame, or null. Valid until Pop.
  const Frame* Front() {
    if (read_ == arrived_) return nullptr;
    const Frame& frame = (*inbox_)[read_ % kWindow];
    peer_is_open_ = true;
    read_by_peer_ = std::clamp(frame.frames_read, read_by_peer_, sent_);
    return &frame;
  }

  void Pop() noexcept {
    ++read_;
    try {
      PostReceive();
    } catch (const std::exception&) {
      return;  // The frames that came before the failure can still be read.
    }
  }

  // Null until the connection has failed. Every frame that came before has then arrived.
  const char* failure() const {
    // With no receive posted, the waiter hears of nothing.
    return failed_ ? failure_.c_str() : read_ == posted_ ? "the connection is closed" : nullptr;
  }

 private:
  static constexpr std::chrono::milliseconds kEchoTimeout{1000};
  static constexpr uint64_t kWindow = 8;
  using Window = std::array<Frame, kWindow>;

  void PostReceive() {
    in_->recv(peer_, kFrameSlot, posted_ % kWindow * sizeof(Frame), sizeof(Frame));
    ++posted_;
  }

  void WaitForFrames() {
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

  int peer_;
  Notifier& notifier_;
  std::unique_ptr<Window> inbox_ = std::make_unique_for_overwrite<Window>();
  std::unique_ptr<Window> outbox_ = std::make_unique_for_overwrite<Window>();
  Buffer in_;
  Buffer out_;
  Buffer own_echo_;
  Buffer peers_echo_;
  uint64_t sent_ = 0;
  uint64_t read_by_peer_ = 0;
  bool peer_is_open_ = false;
  uint64_t posted_ = 0;
  uint64_t read_ = 0;
  uint64_t reported_ = 0;

  std::atomic<uint64_t> arrived_ = 0;
  std::string failure_;
  std::atomic<bool> failed_ = false;
  std::thread waiter_;
};

}  // namespace plait::gloo_plugin
