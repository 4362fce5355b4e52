// Reading flight-recorder dumps, and making sense of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace plait::trace {

struct Operation {
  std::string kind;
  std::string call;
  std::string status;
  std::optional<int64_t> sequence;  // Of a collective.
  int64_t tag;
  int64_t start_ns;
  std::optional<int64_t> end_ns;
};

// What one rank recorded about one group.
struct Dump {
  std::string group;
  std::string group_id;
  std::string backend;
  int rank;
  int size;
  int64_t dumped_ns;
  int64_t last_called;
  std::string failure;
  std::vector<Operation> operations;
  bool truncated;
  bool complete;  // It has every operation since the group began.
};

// Keeps what it can of a file that was cut short. Throws std::runtime_error, with the reason, if
// that is nothing.
Dump ParseDump(std::string_view text);

// Says, for each group, at which collective its ranks diverged.
std::string Diagnose(const std::vector<Dump>& dumps);

// In the Trace Event format, which Perfetto opens.
std::string Timeline(const std::vector<Dump>& dumps);

}  // namespace plait::trace
