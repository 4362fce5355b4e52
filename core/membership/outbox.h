// Reliable delivery across reconnections. The sender's Outbox keeps each message until it is
// acknowledged, and the receiver's Inbox drops duplicates.
#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "core/net/wire.h"
#include "core/settings/settings.h"

namespace plait::core {

class Outbox {
 public:
  uint64_t next_number() const { return acknowledged_ + frames_.size(); }
  const std::string& Add(std::string frame) { return frames_.emplace_back(std::move(frame)); }
  // The peer has received `count` messages.
  void Acknowledge(uint64_t count) {
    for (; acknowledged_ < count && !frames_.empty(); ++acknowledged_) frames_.pop_front();
  }
  // To send again on a new connection.
  const std::deque<std::string>& unacknowledged() const { return frames_; }

 private:
  uint64_t acknowledged_ = 0;
  std::deque<std::string> frames_;
};

class Inbox {
 public:
  // False for a repeat. Throws on a gap.
  bool Accept(uint64_t number, size_t bytes) {
    if (number > count_) Reader::Malformed();
    if (number < count_) return false;
    ++count_;
    unacknowledged_bytes_ += bytes;
    return true;
  }
  bool owes_acknowledgement() const { return unacknowledged_bytes_ >= kMeshAcknowledgeBytes; }
  uint64_t TakeAcknowledgement() {
    unacknowledged_bytes_ = 0;
    return count_;
  }

 private:
  uint64_t count_ = 0;
  size_t unacknowledged_bytes_ = 0;
};

}  // namespace plait::core
