// An ordered stream of small frames, each way, between this rank and one peer.
//
// Gloo moves a message only once its receive is posted, ends the process if it is too long for
// that, and reports completion only to a thread that blocks. So each side keeps a window of
// full-sized receives posted, with a thread to wait on them, and sends only into receives that it
// knows of.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <thread>

#include "plugins/gloo/notifier.h"
#include "plugins/gloo/pairs.h"

namespace plait::gloo_plugin {

// Gloo's collectives use the prefixes 1 to 8.
constexpr uint64_t kFrameSlot = uint64_t{0x40} << 56;
constexpr uint64_t kBulkSlot = uint64_t{0x41} << 56;
constexpr uint64_t kEchoSlot = uint64_t{0x42} << 56;

struct Frame {
  // One message of 32 KiB, with its record.
  static constexpr size_t kBodyBytes = (32 << 10) + 32;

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
  Stream(Pairs& pairs, int peer, Notifier& notifier);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  // The pair must be closed first.
  ~Stream();

  // Comes before any other call. If it throws PLAIT_ERROR_LIMIT, the pair is untouched.
  void Open();
  // One place in the window is kept for returning credit.
  bool can_send() const { return sent_ + 1 < read_by_peer_ + kWindow && peer_is_open_; }
  // The body of the next frame, to be filled while `can_send`. Sending leaves it as it is.
  std::span<std::byte> NextBody() { return (*outbox_)[sent_ % kWindow].body; }
  void Send(size_t body_bytes, uint64_t eager_received);
  bool owes_credit() const {
    return read_ - reported_ >= kWindow / 2 && sent_ < read_by_peer_ + kWindow;
  }
  // Closing could discard what is still on its way, so this asks the peer's I/O thread for an echo.
  // These must be the last calls, since a wait that times out closes every pair.
  void AskForEcho();
  void AwaitEcho();

  // The oldest unread frame, or null. Valid until Pop.
  const Frame* Front();
  void Pop() noexcept;
  // Null until the connection has failed. Every frame that came before has then arrived.
  const char* failure() const {
    // With no receive posted, the waiter hears of nothing.
    return failed_ ? failure_.c_str() : read_ == posted_ ? "the connection is closed" : nullptr;
  }

 private:
  static constexpr uint64_t kWindow = 8;
  using Window = std::array<Frame, kWindow>;

  void PostReceive();
  void WaitForFrames();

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
