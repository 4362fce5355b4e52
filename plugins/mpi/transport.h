// One group's sends and receives: matching, credit and copying.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "plait/plugin.h"
#include "plugins/mpi/engine.h"

namespace plait::mpi {

class Transport {
 public:
  Transport(const plait_host& host, const plait_setup& setup);
  Transport(const Transport&) = delete;
  ~Transport() { Disconnect(); }

  void Connect(const plait_setup& setup);
  void Post(const plait_task* task) noexcept;
  bool Progress() noexcept;
  // Only a receive that has no message yet.
  void Cancel(const plait_task* task) noexcept;
  void Abort() noexcept { aborted_ = true; }

 private:
  struct Peer {
    int mpi_rank = -1;
    uint64_t eager_sent = 0, eager_confirmed = 0, eager_received = 0;
  };
  // Channel and tag, the source, and the order of posting or arrival.
  using Position = std::tuple<uint64_t, int, uint64_t>;
  struct P2pOp {
    const plait_task* task;
    uint64_t bytes;
    uint64_t moved = 0;
  };

  void StartSend(const plait_task* task);
  void StartReceive(const plait_task* task);
  bool Exchange();
  void Handle(Packet packet);
  void Match(const plait_task* task, const Packet& packet);
  void Grant(const Header& from, uint64_t bytes);
  void SendPieces(const Header& grant);
  void TakePiece(const Packet& packet);
  void Send(int peer, const Header& header, const void* data, uint64_t bytes, bool ends_message);
  void Finish(const plait_task* task, int peer, uint64_t bytes);
  void Fail(plait_status status, const char* message, int peer = -1) noexcept;
  void Disconnect() noexcept;

  const plait_host& host_;
  const int rank_;
  std::vector<Peer> peers_;
  Engine* engine_ = nullptr;  // Null in a group of one, and after a failure.
  uint64_t group_ = 0;
  uint64_t next_message_ = 0;
  uint64_t next_unmatched_ = 0;
  std::atomic<bool> aborted_ = false;
  plait_outcome failure_{sizeof(plait_outcome)};
  char failure_text_[128] = "";

  std::unordered_set<const plait_task*> pending_;
  std::map<Position, const plait_task*> unmatched_receives_;
  std::map<Position, Packet> unmatched_messages_;
  std::unordered_map<uint64_t, P2pOp> sends_;           // By message.
  std::map<std::pair<int, uint64_t>, P2pOp> receives_;  // By source and message.
};

}  // namespace plait::mpi
