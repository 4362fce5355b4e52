// Sends and receives device memory through host memory, over a tagged plugin or within this rank.
// Not thread-safe.
//
// It is a rendezvous protocol, with a channel for each message:
//   header          The sender gives the length and a serial number, under the user's tag. The
//                   plugin matches only this; the later messages are tagged with the number.
//   ready to send   The sender's stream has reached the send.
//   clear to send   The receiver's stream is ready too, and it is this message's turn: a receiver
//                   takes one message of each peer at a time. It gives the length that fits.
//   data            Pieces. Only now does either side take host memory, for two of them: one is
//                   copied while the other travels.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <utility>

#include "core/device/device_op.h"
#include "core/device/ready_list.h"

namespace plait::core {

class Staging {
 public:
  explicit Staging(DeviceOpOwner& owner) : owner_(owner) {}

  // If any of these three throws, the operation has not been taken.
  void Add(DeviceOp& op, Transport& transport);
  // These two start `op.check`, for a send or receive that a device plugin runs.
  // Without tags, as the operation starts: the receiver compares the two calls, since unequal ones
  // may hang. With `confirms`, the check then waits for EndWait, and confirms as below.
  void Compare(DeviceOp& op, Transport& transport, bool confirms);
  // With tags, once the operation has finished: the sender tells the receiver so.
  void Confirm(DeviceOp& op, Transport& transport);
  static void EndWait(DeviceOp& op);
  bool busy() const { return !ops_.empty(); }
  // Whether there is more to wait for than the plugin, whose descriptor would wake a sleeper.
  bool must_poll() const { return ops_.any_ready(); }
  // Returns whether anything happened.
  bool Progress();

 private:
  void Start(DeviceOp& op, Transport& transport, Routine routine);

  DeviceOpOwner& owner_;
  ReadyList ops_;
  uint32_t sent_ = 0;
  std::map<std::pair<int, plait_kind>, uint32_t> compared_;  // By peer and direction.
  std::map<int, std::list<DeviceOp*>> receives_by_source_;   // The first of each has its turn.
};

}  // namespace plait::core
