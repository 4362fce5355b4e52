// What a frame's body holds: records, each followed by its payload. Messages that queue up behind a
// full window share a frame, and so the system calls and wake-ups that a frame costs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "plugins/gloo/stream.h"

namespace plait::gloo_plugin {

struct Record {
  enum class Kind : uint32_t {
    kEager,     // A whole message follows.
    kOffer,     // Rendezvous: send `id` has a message of `bytes`.
    kAccept,    // A receive is posted for the first `bytes` of send `id`.
    kData,      // The oldest accepted data follows, since it fits in a frame.
    kSent,      // The oldest accepted data went just before this frame.
    kReceived,  // Send `id` has arrived.
  };

  uint64_t payload_bytes() const { return kind == Kind::kEager || kind == Kind::kData ? bytes : 0; }

  Kind kind;
  uint32_t channel;
  uint32_t tag;
  uint32_t reserved;
  uint64_t id;
  uint64_t bytes;
};

constexpr size_t kMaxPayloadBytes = Frame::kBodyBytes - sizeof(Record);

// Writes at the front of `room`, and shrinks it. False if the record does not fit.
inline bool PutRecord(std::span<std::byte>& room, const Record& record, const void* payload) {
  const size_t bytes = sizeof(Record) + record.payload_bytes();
  if (bytes > room.size()) return false;
  std::memcpy(room.data(), &record, sizeof(Record));
  std::copy_n(static_cast<const std::byte*>(payload), record.payload_bytes(),
              room.data() + sizeof(Record));
  room = room.subspan(bytes);
  return true;
}

// Calls `visit` with each record and its payload. False if the body ends within one.
template <typename Visit>
bool ForEachRecord(std::span<const std::byte> body, Visit visit) {
  while (body.size() >= sizeof(Record)) {
    Record record;
    std::memcpy(&record, body.data(), sizeof(Record));
    body = body.subspan(sizeof(Record));
    if (record.payload_bytes() > body.size()) return false;
    visit(record, body.first(record.payload_bytes()));
    body = body.subspan(record.payload_bytes());
  }
  return body.empty();
}

}  // namespace plait::gloo_plugin
