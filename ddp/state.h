// The inside of a Reducer. step.cc has the course of a step, and reducer.cc the rest.
//
// Whatever gradients a rank has, and in whatever order, a step is the same collectives:
//
//   1. The roll call.
//   2. Each bucket, in order. One starts once it is full, or else at Finish.
//   3. The report: which parameters were used or amended on any rank, and when they arrived.
//   4. The amended gradients again, and the sparse ones.
//   5. A barrier. If any rank gets through it, all have their averages. Recover rests on that.
#pragma once

#include <chrono>

#include "ddp/layout.h"
#include "ddp/link.h"
#include "ddp/roll_call.h"
#include "ddp/transfers.h"
#include "plait/ddp.hpp"

namespace plait::ddp {

class Reducer::State {
 public:
  using Clock = std::chrono::steady_clock;

  // This rank's part in a step.
  struct Given {
    uint32_t position = 0;  // From 1; 0 if it is not ready.
    bool is_carried = false;
    Rows rows{};
    std::function<void()> amendment{};
  };
  // Each field is the greatest of any rank.
  struct Report {
    uint32_t used;
    uint32_t amended;
    uint32_t position;
  };
  struct Flight {
    size_t missing = 0;
    Clock::time_point start{};
    Clock::time_point end{};
  };

  State(const Group& group, std::vector<Parameter> described, Options options);
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (has_called_roll) link.Abort("it left a training step unfinished");
  }

  // A failure on one rank alone must not leave the others waiting.
  template <typename Body>
  auto Guarded(Body body) {
    try {
      return body();
    } catch (const FinishedEarly&) {
      link.AwaitAll();
      Reset();
      throw;
    } catch (...) {
      link.Abort(CurrentFailure());
      Reset();
      throw;
    }
  }

  const Parameter& Find(size_t parameter) const;
  void RequireBetweenSteps(const char* call) const;
  void PostRollCall(Turn intent, uint64_t sizes = 0);
  const RollCall::Outcome& AwaitRollCall();

  void Ready(size_t parameter, void* stream);
  void Finish(void* stream);
  // Makes the averaged step the last whole one.
  void Commit(void* stream);
  // Forgets the step that is under way.
  void Reset();
  void Adopt(Layout fresh);

  const std::vector<Parameter> parameters;
  const Layout::Rules own_rules;
  const Layout::Rules pytorch_rules;
  const Memory memory;
  Link link;
  RollCall roll_call{link};
  CoalescedBroadcast broadcast;
  std::shared_ptr<Hook> hook;
  Uneven uneven = Uneven::kDivideBySize;
  Root root = Root::kLowest;

  // These change only with a whole step, so the ranks agree on them.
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
  bool is_averaged = false;  // But not known to be so on the others.

  std::vector<Given> given;
  std::vector<Flight> flights;
  uint32_t arrivals = 0;
  size_t started = 0;
  bool has_called_roll = false;
  bool has_joined = false;
  bool continues = false;
  std::optional<RollCall::Outcome> outcome;
  Clock::time_point began;
  void* last_stream = nullptr;

 private:
  void Begin();
  void StartBucket(void* stream);
  void PostAverage(void* data, uint64_t count, plait_type type, Flight* flight, void* stream);
  void FinishBuckets(void* stream);
  void ExchangeReports();
  void AverageAmended(size_t parameter, void* stream);
  void Time(Clock::time_point computed);
  void Rearrange(void* stream);
  void MoveTo(std::vector<Bucket> plan, void* stream);
};

}  // namespace plait::ddp
