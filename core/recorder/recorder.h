// The flight recorder: a group's most recent operations, and their dump for `plait trace`.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "core/operation/fingerprint.h"
#include "core/os/clock.h"

namespace plait::core {

struct Record {
  plait_fingerprint call;
  uint32_t tag;
  plait_status status;  // PLAIT_PENDING if it has not ended.
  Time start;
  Time end;
};

struct DumpHeader {
  std::string group;
  uint64_t group_id;
  std::string backend;
  int rank;
  int size;
  uint64_t last_called;
  std::string failure;
};

// Not thread-safe.
class Recorder {
 public:
  static constexpr uint64_t kCapacity = 512;

  void Add(const Record& record) { ring_[added_++ % kCapacity] = record; }

  // Replaces this rank's file for the group in `directory`, which it makes if need be.
  void Dump(const std::string& directory, const DumpHeader& header,
            std::span<const Record> pending) const;

 private:
  uint64_t added_ = 0;
  std::array<Record, kCapacity> ring_;
};

}  // namespace plait::core
