// The sends and receives with one peer, by the protocols of wire.h.
#pragma once

#include <algorithm>
#include <chrono>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "plugins/ucx/connection.h"

namespace plait::ucx {

using Clock = std::chrono::steady_clock;

class Link {
 public:
  Link(SharedState& shared, int peer, Contact contact);

  // These only queue work. Serve does the work, while the link is on the shared active list.
  void Send(P2pOp& send);
  void AwaitMessage();  // A receive that names this peer is waiting in the matcher.
  void Receive(P2pOp& receive, const Record& record, std::span<const std::byte> data);
  void OnRecords(std::span<const std::byte> records);
  void OnIntroduction(std::string introduction);
  void SayHello();

  // Writes what it can, and acts on failures. While `reading`, it writes nothing that can wait: a
  // write to a peer that has left makes UCX close the connection with its last messages unread.
  // Returns whether anything happened.
  bool Serve(bool reading);
  // False once Serve has nothing left to do. The caller then takes it off the active list.
  bool StaysActive();
  // Polls a local peer's worker.
  bool Poll();
  // For a send or receive that has not started.
  void Cancel(P2pOp& op);
  // Fails the peer's tasks, pending or new: at once, or as UCX lets go of zero-copy ones.
  void Abort(plait_status status, const std::string& why);
  // For when the main worker is about to go: detaches the zero-copy sends and receives, which may
  // be failed once it has gone.
  void DetachZeroCopies();
  void FailDetached() { FailQueue(zero_copy_unsent_); }
  // Starts a flush. It is over once the UCP request that this returns, if any, is complete, and
  // `awaits_flushed` is false.
  void* Flush();
  bool awaits_flushed() const { return awaits_flushed_ && !connection_.failure(); }

  const Connection& connection() const { return connection_; }
  size_t tasks() const { return tasks_; }
  bool active() const { return active_; }
  bool has_exchanged_hellos() const {
    return heard_hello_ && !owes_hello_ && !connection_.sending();
  }
  // Serve would do something now.
  bool can_move() const;
  // Serve will have to act on the passage of time.
  bool has_deadline() const { return connection_.failure() && tasks_ != 0; }

 private:
  void Activate();
  void OnRecord(const Record& record, std::span<const std::byte> data);
  void OnMessage(const Record& record, std::span<const std::byte> data);
  void OnPart(const Record& record, std::span<const std::byte> data);
  void OnAccept(const Record& record);
  void OnData(std::span<const std::byte> data);
  void Match(P2pOp& receive, const Record& record, std::span<const std::byte> data);
  P2pOp* TakeReceive(const Record& record);
  void Consume(uint64_t bytes);

  uint64_t user_window() const { return std::min(shared_.window, kMaxUserCredit); }
  bool owes_credit() const { return credit_owed_ >= user_window() / 2; }
  bool has_urgent_output() const;
  bool Write();
  void Fill(Packet& packet);
  void WriteAccept(Packet& packet, P2pOp& receive);
  bool WriteSend(Packet& packet, P2pOp& send);
  void WritePart(Packet& packet, P2pOp& send, Record record);
  size_t RoomIn(const Packet& packet) const;

  bool IsZeroCopy(const P2pOp& op) const;
  bool can_start_zero_copy() const;
  void StartZeroCopy(P2pOp& op, void* request);
  bool FinishZeroCopies();
  bool holds_zero_copies() const { return !zero_copy_in_.empty() || !zero_copy_out_.empty(); }

  bool HandleFailure();
  void FailWaiting();
  void Succeed(P2pOp& op);
  void Fail(P2pOp& op);
  void FailQueue(Queue<P2pOp>& queue);
  void Release(P2pOp& op);

  SharedState& shared_;
  int peer_;
  Connection connection_;
  size_t tasks_ = 0;
  bool active_ = false;
  bool aborted_ = false;
  bool owes_hello_ = false;
  bool heard_hello_ = false;
  bool needs_flush_ = false;
  bool owes_flush_ = false;
  bool owes_flushed_ = false;
  bool awaits_flushed_ = false;
  std::optional<Error> aborted_by_;
  Clock::time_point deadline_;

  // A send goes from `unsent_` to `written_`: at once, or by `offered_` and `accepted_`.
  Queue<P2pOp> unsent_;
  Queue<P2pOp> offered_;
  Queue<P2pOp> accepted_;
  Queue<P2pOp> written_;  // Complete once UCX has taken the current packet.
  std::pmr::unordered_map<uint32_t, P2pOp*> offers_;
  uint32_t next_id_ = 0;
  uint64_t credit_;

  // A receive that matched an offer goes from `matched_` to `receiving_`.
  Queue<P2pOp> matched_;
  Queue<P2pOp> receiving_;
  uint64_t credit_owed_ = 0;

  // The message that is arriving in parts. They go to its receive, or until one is posted, to
  // `early_parts_`.
  Record first_part_{};
  uint64_t bytes_in_parts_ = 0;
  Queue<P2pOp> receiving_parts_;
  std::vector<std::byte> early_parts_;

  // UCX holds the buffers of these two, and of no others.
  Queue<P2pOp> zero_copy_in_;
  Queue<P2pOp> zero_copy_out_;
  Queue<P2pOp> zero_copy_unsent_;
  int zero_copy_sends_ = 0;
};

}  // namespace plait::ucx
