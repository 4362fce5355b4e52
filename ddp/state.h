// The inside of a Reducer. step.cc runs a step, recovery.cc moves to another group, and reducer.cc
// has the other public methods.
//
// Whatever gradients a rank has, and in whatever order, a step is the same collectives:
//
//   1. The handshake.
//   2. Each bucket, in order. One starts once it is full, or else at Finish.
//   3. The report: which parameters were used or amended on any rank, and in what order.
//   4. The amended gradients again, and the sparse ones.
//   5. A barrier. If any rank gets through it, all have their averages. Recover relies on that.
//      It is left out if the host does not wait for the device.
#pragma once

#include <chrono>

#include "ddp/collectives.h"
#include "ddp/communicator.h"
#include "ddp/handshake.h"
#include "ddp/layout.h"
#include "plait/ddp.hpp"

namespace plait::ddp {

using Clock = std::chrono::steady_clock;

class Reducer::State {
 public:
  // What this rank has been given for one parameter, in the step in progress.
  struct GradientState {
    uint32_t position = 0;  // In the order of Ready calls, from 1. 0 if it is not ready.
    bool is_carried = false;
    Rows rows{};
    std::function<void()> amendment{};
  };
  // One for each parameter. Each field is reduced with max over the ranks.
  struct Report {
    uint32_t used;
    uint32_t amended;
    uint32_t position;
  };
  struct BucketState {
    size_t pending = 0;  // Gradients that are not ready.
    Clock::time_point start{};
    Clock::time_point end{};
  };

  State(const Group& group, std::vector<Parameter> described, Options options);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (has_posted_handshake) comm.Abort("it left a training step unfinished");
  }

  // A failure on one rank alone must not leave the others waiting.
  template <typename Body>
  auto AbortOnError(Body body) {
    try {
      return body();
    } catch (const FinishedEarly&) {
      comm.AwaitAll();
      Reset();
      throw;
    } catch (...) {
      comm.Abort(CurrentExceptionMessage());
      Reset();
      throw;
    }
  }

  const Parameter& Find(size_t parameter) const;
  void RequireBetweenSteps(const char* call) const;
  void PostHandshake(Turn turn, void* stream, uint64_t sizes = 0);
  const Handshake::Outcome& AwaitHandshake();

  void Ready(size_t parameter, void* stream);
  void Finish(void* stream);
  // Counts the averaged step as complete, and rebuilds the buckets if that is due.
  void Commit(void* stream);
  // Forgets the step in progress.
  void Reset();
  void SetLayout(Layout fresh);
  // Gives up the step in progress, and moves to a group that succeeds the present one.
  void Attach(const Group& group);
  // Gives the plan new memory, and forgets the gradients in the old.
  void ReplaceBuckets(std::vector<Bucket> plan, void* stream);
  // Leaves the layout as a plan, without memory.
  void FreeBuckets(void* stream);

  const std::vector<Parameter> parameters;
  const Layout::Rules own_rules;
  const Layout::Rules pytorch_rules;
  const std::function<void()> before_move;
  const Memory memory;
  Communicator comm;
  Handshake handshake{comm};
  CoalescedBroadcast broadcast;
  std::shared_ptr<Hook> hook;
  Uneven uneven = Uneven::kDivideBySize;
  Root root = Root::kLowest;

  // These change only in Commit and Regroup, so the ranks agree on them.
  Layout layout;
  uint64_t steps = 0;

  uint64_t identity = 0;
  uint64_t checksum = 0;
  uint64_t last_trained = 0;
  std::vector<Report> reports;
  std::vector<GatheredRows> gathered;
  int32_t divisor = 1;
  int32_t active = 1;
  Timings timings;
  bool is_averaged = false;        // This rank has the step's averages, but others may not.
  bool has_stale_buckets = false;  // A rank that was left out may still write to them.

  // The step in progress.
  std::vector<GradientState> gradients;
  std::vector<BucketState> bucket_states;
  uint32_t num_ready = 0;
  size_t num_started = 0;
  bool has_posted_handshake = false;
  bool has_joined = false;
  bool continues = false;
  std::optional<Handshake::Outcome> outcome;
  Clock::time_point began;
  void* last_stream = nullptr;

 private:
  void Begin(void* stream);
  void StartBucket(void* stream);
  void PostAverage(void* data, uint64_t count, plait_type type, BucketState* state, void* stream);
  void FinishBuckets(void* stream);
  void ExchangeReports();
  void AverageAmended(size_t parameter, void* stream);
  void RecordTimings(Clock::time_point computed);
  void RebuildBuckets(void* stream);
  void MoveTo(std::vector<Bucket> plan, void* stream);
};

}  // namespace plait::ddp
