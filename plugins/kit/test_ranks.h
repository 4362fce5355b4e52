// For tests: ranks of the kit in one thread, with no core.
#pragma once

#include <algorithm>
#include <array>
#include <cerrno>
#include <deque>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "plait/kit.h"

namespace plait::kit {

// It has its buffer exactly until it is complete, so that a sanitizer sees any later use.
struct Task : plait_task {
  Task(plait_kind which, int other, uint32_t its_tag, const std::string& bytes)
      : plait_task{.kind = which, .count = bytes.size(), .peer = other, .tag = its_tag},
        buffer(bytes.begin(), bytes.end()) {
    element_bytes = 1;
    scratch = space->data();
    input = output = buffer.data();
  }

  bool pending() const { return status == PLAIT_PENDING; }

  struct alignas(16) Space : std::array<char, PLAIT_TASK_SCRATCH_BYTES> {};
  std::unique_ptr<Space> space = std::make_unique<Space>();
  std::vector<char> buffer;
  // Once it is complete.
  plait_status status = PLAIT_PENDING;
  int source = -1;
  uint64_t length = 0;
  std::string reason;
  std::string data;
};

inline constexpr plait_host kHost{
    .fail = [](plait_status status, const char* /*message*/) { return status; },
    .complete =
        [](const plait_task* given, const plait_outcome* outcome) {
          Task& task = const_cast<Task&>(static_cast<const Task&>(*given));
          if (!task.pending()) __builtin_trap();
          task.status = outcome->status;
          task.source = outcome->peer;
          task.length = outcome->bytes;
          task.reason = outcome->message != nullptr ? outcome->message : "";
          task.data.assign(task.buffer.begin(), task.buffer.end());
          task.buffer = std::vector<char>();
          task.space.reset();
        },
};

class Ranks {
 public:
  explicit Ranks(int size) : transports_(size) {}
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() { CloseAll(); }

  plait_transport*& operator[](int rank) { return transports_[rank]; }

  Task& Post(int rank, plait_kind kind, int peer, uint32_t tag, const std::string& bytes) {
    const plait_task* const task = &tasks_.emplace_back(kind, peer, tag, bytes);
    plait_kit_post(transports_[rank], &task, 1);
    return tasks_.back();
  }
  Task& Send(int from, int to, uint32_t tag, const std::string& bytes) {
    return Post(from, PLAIT_SEND, to, tag, bytes);
  }
  Task& Receive(int at, int from, uint32_t tag, size_t room) {
    return Post(at, PLAIT_RECV, from, tag, std::string(room, '.'));
  }

  bool Step() {
    bool moved = false;
    for (plait_transport* each : transports_) moved |= each && plait_kit_progress(each) != 0;
    return moved;
  }
  // Until nothing more happens.
  void Settle() {
    while (Step()) continue;
  }

  // As the core destroys a group.
  void Close(int rank) {
    if (transports_[rank] == nullptr) return;
    plait_kit_abort(transports_[rank]);
    plait_kit_progress(transports_[rank]);
    plait_kit_close(transports_[rank]);
    transports_[rank] = nullptr;
  }
  void CloseAll() {
    for (size_t rank = 0; rank < transports_.size(); ++rank) Close(static_cast<int>(rank));
  }

  const std::deque<Task>& tasks() const { return tasks_; }

 private:
  std::vector<plait_transport*> transports_;
  std::deque<Task> tasks_;
};

// Their streams are small buffers, which take and give a random part of what is asked.
class RanksInMemory : public Ranks {
 public:
  static constexpr uint32_t kEagerBytes = 1000;
  static constexpr uint32_t kWindowBytes = 16000;

  struct End {
    End* other;
    std::minstd_rand* random;
    std::string unread;
    bool closed = false;
  };

  explicit RanksInMemory(int size, uint32_t seed = 1,
                         decltype(plait_kit_backend::collective) collective = nullptr)
      : Ranks(size), size_(size), random_(seed + 1), ends_(size * size) {
    const plait_kit_backend backend{
        .read = Read,
        .write = Write,
        .close = [](plait_kit_stream* stream) { EndOf(stream).closed = true; },
        .collective = collective,
        .eager_bytes = kEagerBytes,
        .window_bytes = kWindowBytes};
    for (int rank = 0; rank < size; ++rank) {
      std::vector<plait_kit_stream> streams(size, {-1, nullptr});
      for (int peer = 0; peer < size; ++peer) {
        if (peer != rank) streams[peer].context = &(end(rank, peer) = {&end(peer, rank), &random_});
      }
      opened_ &=
          plait_kit_adopt(&kHost, &backend, rank, size, streams.data(), &(*this)[rank]) == PLAIT_OK;
    }
  }
  ~RanksInMemory() { CloseAll(); }

  bool opened() const { return opened_; }
  End& end(int rank, int peer) { return ends_[rank * size_ + peer]; }

 private:
  static constexpr size_t kCapacity = 4096;

  static End& EndOf(plait_kit_stream* stream) { return *static_cast<End*>(stream->context); }
  static size_t Portion(End& end) { return 1 + (*end.random)() % (2U << (*end.random)() % 13); }
  static ssize_t Fail(int error) { return errno = error, -1; }

  static ssize_t Read(plait_kit_stream* stream, iovec* parts, int count) {
    End& end = EndOf(stream);
    if (end.unread.empty()) return end.other->closed ? 0 : Fail(EAGAIN);
    const size_t most = std::min(Portion(end), end.unread.size());
    size_t moved = 0;
    for (const iovec& part : std::span(parts, count)) {
      moved += end.unread.copy(static_cast<char*>(part.iov_base),
                               std::min(part.iov_len, most - moved), moved);
    }
    end.unread.erase(0, moved);
    return static_cast<ssize_t>(moved);
  }

  static ssize_t Write(plait_kit_stream* stream, iovec* parts, int count) {
    End& to = *EndOf(stream).other;
    if (to.closed) return Fail(EPIPE);
    if (to.unread.size() >= kCapacity) return Fail(EAGAIN);
    const size_t most = std::min(Portion(to), kCapacity - to.unread.size());
    size_t moved = 0;
    for (const iovec& part : std::span(parts, count)) {
      const size_t bytes = std::min(part.iov_len, most - moved);
      to.unread.append(static_cast<const char*>(part.iov_base), bytes);
      moved += bytes;
    }
    return static_cast<ssize_t>(moved);
  }

  int size_;
  std::minstd_rand random_;
  std::vector<End> ends_;
  bool opened_ = true;
};

// Differs by `seed` and by position.
inline std::string Pattern(size_t bytes, uint32_t seed = 0) {
  std::minstd_rand random(seed + 1);
  std::string text(bytes, 0);
  for (char& each : text) each = static_cast<char>('A' + random() % 58);
  return text;
}

}  // namespace plait::kit
