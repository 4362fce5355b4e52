// Tagged send and receive, by two protocols:
//
// - Eager: a small message goes in a frame, while the peer holds few enough unexpected ones.
// - Rendezvous: any other is offered, and waits for a receive to accept as much as fits. That moves
//   in a frame if it can, and otherwise straight between the users' buffers.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plugins/boundary/matcher.h"
#include "plugins/gloo/records.h"
#include "plugins/gloo/stream.h"

namespace plait::gloo_plugin {

class PointToPoint {
 public:
  PointToPoint(Pairs& pairs, Notifier& notifier);

  void Post(const plait_task& task);
  void Progress();
  void Cancel(const plait_task& task);
  // Closes the connection, and fails the peer's tasks, pending or new.
  void FailPeer(int peer, plait_status status, const std::string& why);
  void FailAll(plait_status status, const std::string& why);
  // Waits until the peers have what was sent to them. Only closing may follow.
  void Flush();

 private:
  using Kind = Record::Kind;

  // In a receive's scratch space, while it waits for a message. `task` is null once it has one.
  struct Receive : plait_posted {
    const plait_task* task;
  };
  using Matcher = plugin::Matcher<Receive, Record>;
  struct Outgoing {
    const plait_task* task;
    bool is_accepted = false;
    Buffer buffer{};  // If it is accepted, and too long for a frame.
  };
  struct Incoming {
    const plait_task* task;
    Record offer;
    Buffer buffer;  // If it is too long for a frame.
  };
  // A record that waits for room in the window, and the task that sending it completes.
  struct Reply {
    Record record;
    const plait_task* task;
  };
  struct Peer {
    bool has_unsent() const {
      return !replies.empty() || (!sends.empty() && sends.rbegin()->first >= first_unsent);
    }

    std::unique_ptr<Stream> stream;      // From first use, until it fails.
    std::map<uint64_t, Outgoing> sends;  // By id.
    uint64_t first_unsent = 0;           // The peer has not heard of the sends from this id on.
    std::deque<Incoming> accepted;
    std::deque<Reply> replies;
    // Running totals of the cost of eager messages.
    uint64_t eager_sent = 0;
    uint64_t eager_delivered = 0;
    uint64_t eager_received = 0;
    bool writable = true;
    plait_status status = PLAIT_OK;
    std::string why;
  };

  // Opens the stream if this is its first use. If it throws, it may be called again.
  Peer& OpenPeer(int rank);
  // Opens the streams that the task needs. If it cannot, it fails the task and returns false.
  bool OpenPeersOf(const plait_task& task);
  // Runs a call into Gloo. If that fails, the stream's waiter hears of it too.
  template <typename Call>
  void Write(Peer& peer, Call call);
  void Read(int rank);
  void OnRecord(int rank, const Record& record, std::span<const std::byte> payload);
  void Match(const plait_task& task, int rank, const Record& message,
             std::span<const std::byte> payload);
  static std::span<const std::byte> FillFrame(Peer& peer);
  static void OnWritten(Peer& peer, int rank, const Record& record);
  void SendUnsent(int rank);
  void Disconnect(int rank, plait_status status, const std::string& why);

  Pairs& pairs_;
  Notifier& notifier_;
  std::vector<std::unique_ptr<Peer>> peers_;
  std::vector<int> opened_;
  Matcher matcher_;
  uint64_t next_id_ = 0;
};

}  // namespace plait::gloo_plugin
