// What joins the ranks of a simulated communicator: a Unix socket each way between every two.
// As on NVLink, a peer's death goes unnoticed, and only an abort ends the wait. A peer's abort
// ends it too, as if the data had come.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace plait::simulated {

struct Move {
  bool sends;
  int peer;
  std::byte* data;
  uint64_t bytes;
};

class Wires {
 public:
  enum class Outcome : uint8_t { kDone, kAborted, kLengthsDiffer };

  // `name` is the prefix of the sockets' names. If it is a path, they are files.
  Wires(std::string name, int rank, int size);
  Wires(const Wires&) = delete;
  Wires& operator=(const Wires&) = delete;
  ~Wires();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(in_.size()); }
  // False if it was aborted.
  bool Connect();
  // In order for each peer and direction. No send is buffered.
  Outcome Run(const std::vector<Move>& moves);
  // Blocks until Abort is called.
  Outcome Hang() const;
  // From any thread.
  void Abort();
  bool aborted() const { return aborted_; }

 private:
  std::string name_;
  int rank_;
  std::vector<int> in_;
  std::vector<int> out_;
  std::vector<bool> gave_up_;
  int abort_event_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace plait::simulated
