// A C++ plugin's side of the C boundary.
#pragma once

#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "plait/error.hpp"
#include "plait/plugin.h"

namespace plait::plugin {

// Set when the plugin loads.
inline const plait_host* host = nullptr;

// Passes on the failure of one of the core's functions, whose message the core still has.
struct HostFailure {
  plait_status status;
};

inline void CheckHost(plait_status status) {
  if (status != PLAIT_OK) throw HostFailure{status};
}

inline bool IsOutOfMemory(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
}

inline plait_status StatusOf(const std::exception& error) {
  if (const auto* own = dynamic_cast<const Error*>(&error)) return own->status();
  return IsOutOfMemory(error) ? PLAIT_ERROR_LIMIT : PLAIT_ERROR_SYSTEM;
}

inline const char* ReasonOf(const std::exception& error) {
  return IsOutOfMemory(error) ? "out of memory" : error.what();
}

// Turns what `body` throws into a status.
template <typename Body>
plait_status Guard(Body body) noexcept {
  try {
    body();
    return PLAIT_OK;
  } catch (const HostFailure& failure) {
    return failure.status;
  } catch (const std::exception& error) {
    return host->fail(StatusOf(error), ReasonOf(error));
  }
}

inline std::vector<std::string> Allgather(const plait_setup& setup, std::string_view blob) {
  std::vector<std::string> blobs;
  const plait_sink collect = [](void* context, const void* data, uint64_t bytes) {
    static_cast<decltype(blobs)*>(context)->emplace_back(static_cast<const char*>(data), bytes);
  };
  CheckHost(setup.allgather(&setup, blob.data(), blob.size(), collect, &blobs));
  return blobs;
}

template <typename Struct>
std::vector<Struct> AllgatherStructs(const plait_setup& setup, const Struct& own) {
  std::vector<Struct> all;
  for (const auto& blob : Allgather(setup, {reinterpret_cast<const char*>(&own), sizeof(own)})) {
    blob.copy(reinterpret_cast<char*>(&all.emplace_back()), sizeof(Struct));
  }
  return all;
}

inline uint64_t BytesOf(const plait_task& task) { return task.count * task.element_bytes; }

inline void CompleteReceive(const plait_task& task, int source, uint64_t bytes_sent) {
  const plait_outcome outcome{
      .struct_size = sizeof(plait_outcome), .peer = source, .bytes = bytes_sent};
  host->complete(&task, &outcome);
}

inline void CompleteWithFailure(const plait_task& task, plait_status status, int peer,
                                const char* message) {
  const plait_outcome outcome{
      .struct_size = sizeof(plait_outcome), .status = status, .peer = peer, .message = message};
  host->complete(&task, &outcome);
}

}  // namespace plait::plugin
