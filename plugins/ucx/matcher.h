// Pairs receives with messages, first in first out by (source, channel, tag), in constant time.
// UCX's own matching searches lists, and cannot span workers.
#pragma once

#include <cstddef>
#include <list>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "plugins/ucx/transfer.h"
#include "plugins/ucx/wire.h"

namespace plait::ucx {

// A message that came before its receive: an eager one with its data, or an offer.
struct EarlyMessage {
  int source;
  Record record;
  std::pmr::string data;  // A vector would construct its bytes one at a time.
};

class Matcher {
 public:
  explicit Matcher(std::pmr::memory_resource& memory)
      : memory_(memory), receives_(&memory), by_tag_(&memory), by_source_(&memory) {}

  // The oldest message for the receive. If there is none, the receive waits here.
  std::optional<EarlyMessage> Post(Transfer& receive);
  // The oldest receive for the message. If there is none, the message waits here.
  Transfer* Arrive(int source, const Record& record, std::span<const std::byte> data);
  void Cancel(Transfer& receive);
  // Moves the receives that name `source` to `taken`.
  void TakeReceives(int source, Queue<Transfer>& taken);
  void TakeAllReceives(Queue<Transfer>& taken);
  void DropMessages(int source);

  bool awaits_any_source() const { return any_source_receives_ != 0; }

 private:
  // Channels take 7 bits, and ranks 24.
  using Key = uint64_t;
  using Messages = std::pmr::list<EarlyMessage>;
  using Receives = std::pmr::unordered_map<Key, Queue<Transfer>>;

  static Key KeyOf(int source, uint32_t channel, uint32_t tag) {
    return Key{channel} << 56 | static_cast<Key>(source + 1) << 32 | tag;
  }
  static int SourceOf(Key key) { return static_cast<int>(key >> 32 & 0xffffff) - 1; }

  std::optional<EarlyMessage> TakeMessage(const plait_task& receive);
  void Remove(Receives::iterator entry, Transfer& receive);

  std::pmr::memory_resource& memory_;
  // No entry is empty.
  Receives receives_;
  Receives::node_type spare_;  // Reusing an entry is quicker than the pool.
  std::pmr::unordered_map<Key, Messages> by_tag_;
  std::pmr::unordered_map<Key, std::pmr::list<Messages::iterator>> by_source_;
  uint64_t posted_ = 0;
  size_t any_source_receives_ = 0;
};

}  // namespace plait::ucx
