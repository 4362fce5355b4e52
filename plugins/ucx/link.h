// The transfers with one peer, by the protocols of wire.h.
#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "plugins/ucx/connection.h"

namespace plait::ucx {

using Clock = std::chrono::steady_clock;

class Link {
 public:
  Link(Station& station, int peer, Contact contact);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() = default;

  // These only take note. Serve does the work, while the link is on the station's active list.
  void Send(Transfer& send);
  void AwaitMessage();  // A receive that names this peer is waiting in the matcher.
  void Receive(Transfer& receive, const Record& record, std::span<const std::byte> data);
  void OnRecords(std::span<const std::byte> records);
  void OnLetter(std::string letter);
  void SayHello();

  // Writes what it can, and acts on failures. While `reading`, it writes nothing that can wait: a
  // write to a peer that has left makes UCX close the connection with its last messages unread.
  // Returns whether anything happened.
  bool Serve(bool reading);
  // False once Serve has nothing left to do. The caller then takes it off the active list.
  bool StaysActive();
  // Polls a near peer's worker.
  bool Poll();
  // For a transfer that has not started.
  void Cancel(Transfer& transfer);
  // Fails its tasks, pending or new: at once, or as UCX lets go of zero-copy ones.
  void Sever(plait_status status, const std::string& why);
  // For when the main worker is about to go: detaches the zero-copy transfers, which may be failed
  // once it has gone.
  void Disown();
  void FailDisowned();
  // Null if it has nothing to flush; else a UCP request.
  void* Flush() const;

  const Connection& connection() const { return connection_; }
  size_t tasks() const { return tasks_; }
  bool active() const { return active_; }
  bool has_met() const { return heard_hello_ && !owes_hello_ && !connection_.sending(); }
  // Serve would do something now.
  bool can_move() const;
  // Serve will have to act on the passage of time.
  bool has_deadline() const { return connection_.failure() && tasks_ != 0; }

 private:
  void Activate();
  void OnRecord(const Record& record, std::span<const std::byte> data);
  void OnAccept(const Record& record);
  void OnData(std::span<const std::byte> data);
  void Match(Transfer& receive, const Record& record, std::span<const std::byte> data);

  bool owes_credit() const { return credit_owed_ >= station_.window / 2; }
  bool has_urgent_output() const;
  bool Write();
  void Fill(Packet& packet);
  void WriteAccept(Packet& packet, Transfer& receive);
  bool WriteSend(Packet& packet, Transfer& send);
  void WriteData(Packet& packet, Transfer& send);
  size_t RoomIn(const Packet& packet) const;

  bool IsZeroCopy(const Transfer& transfer) const;
  bool can_start_zero_copy() const;
  void StartZeroCopy(Transfer& transfer, void* request);
  bool FinishZeroCopies();
  bool holds_zero_copies() const { return !zero_copy_in_.empty() || !zero_copy_out_.empty(); }

  bool HandleFailure();
  void FailWaiting();
  void Succeed(Transfer& transfer);
  void Fail(Transfer& transfer);
  void FailAll(Queue<Transfer>& queue);
  void Release(Transfer& transfer);

  Station& station_;
  int peer_;
  Connection connection_;
  size_t tasks_ = 0;
  bool active_ = false;
  bool severed_ = false;
  bool owes_hello_ = false;
  bool heard_hello_ = false;
  bool needs_flush_ = false;
  std::optional<Error> severed_by_;
  Clock::time_point give_up_at_;

  // A send goes from `unsent_` to `written_`: at once, or by `offered_` and `accepted_`.
  Queue<Transfer> unsent_;
  Queue<Transfer> offered_;
  Queue<Transfer> accepted_;
  Queue<Transfer> written_;  // Complete once UCX has taken the current packet.
  std::pmr::unordered_map<uint32_t, Transfer*> offers_;
  uint32_t next_id_ = 0;
  uint64_t credit_;

  // A receive that matched an offer goes from `matched_` to `receiving_`.
  Queue<Transfer> matched_;
  Queue<Transfer> receiving_;
  uint64_t credit_owed_ = 0;

  // UCX holds the buffers of these two, and of no others.
  Queue<Transfer> zero_copy_in_;
  Queue<Transfer> zero_copy_out_;
  Queue<Transfer> zero_copy_unsent_;
  int zero_copy_sends_ = 0;
};

}  // namespace plait::ucx
