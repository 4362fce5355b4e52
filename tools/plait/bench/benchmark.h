// The one benchmark loop, so that Plait and the libraries it is compared with are timed alike.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "plait/plait.h"

namespace plait::bench {

class Library {
 public:
  Library(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Library() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  // Ordinary memory, aligned to a page, unless overridden.
  virtual std::shared_ptr<float[]> Allocate(uint64_t count);
  // With a 16-bit type, each of these floats holds two elements.
  virtual plait_type type() const { return PLAIT_FLOAT32; }
  // If so, the host touches buffers only through Copy, and Run need only enqueue.
  virtual bool on_device() const { return false; }
  virtual void Copy(float* to, const float* from, uint64_t count) { std::copy_n(from, count, to); }
  // Waits for all that Run has enqueued.
  virtual void Finish() {}
  // A blocking operation with the meaning that it has in plait.h. Reductions are sums. Only
  // allreduce and broadcast are in place.
  virtual void Run(plait_kind kind, const float* input, float* output, uint64_t count,
                   int peer) = 0;
  // The largest of the ranks' values.
  virtual double Max(double value) = 0;

 private:
  int rank_;
  int size_;
};

struct Settings {
  std::vector<std::string> operations{};
  std::vector<uint64_t> sizes{};
  bool csv = false;
  bool shared = false;  // For a library that has memory of its own to offer.
  int batches = 9;
  int batch_milliseconds = 20;
  // These three need the ranks to be on one host, with buffers in its memory.
  int late_microseconds = 0;  // The ranks take turns to arrive this late.
  bool cold = false;          // Each rank empties its caches before a call.
  bool distance = false;      // Adds a column for the cores' distance.
};

std::vector<const char*> OperationNames();

// For a peer's program, which is run as `PROGRAM OPERATION,... BYTES... [FLAG]...`, with the timing
// flags of `plait bench`. Exits on bad usage.
Settings PeerSettings(const std::vector<std::string>& arguments);

// Rank 0 prints the results. False if any was wrong.
bool RunBenchmark(Library& library, const Settings& settings);

}  // namespace plait::bench
