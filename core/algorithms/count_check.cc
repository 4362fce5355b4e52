// The mismatch check's second part, for the counts of a "V" collective, which fit no fingerprint.
#include <algorithm>

#include "core/algorithms/algorithms.h"
#include "core/operation/blocks.h"
#include "core/operation/fingerprint.h"
#include "core/text/hash.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

// A rank states what it will send to each rank and what it expects from each. In all but the
// all-to-all, both are the counts that every rank must share.
struct Counts {
  const uint64_t* sends;
  const uint64_t* expects;
};

Counts CountsOf(const plait_task& task) {
  const uint64_t* shared = SharedCounts(task);
  return {shared, task.kind == PLAIT_ALLTOALLV ? task.output_counts : shared};
}

// Sums to zero over the ranks if their counts fit, and almost surely not otherwise.
uint64_t Imbalance(const Team& team, const plait_task& task) {
  const Counts counts = CountsOf(task);
  const int self = team.rank();
  uint64_t sum = 0;
  for (int other = 0; other < team.size(); ++other) {
    const int partner = task.kind == PLAIT_ALLTOALLV ? other : team.RankAt(1);
    const auto term = [&](int from, int to, uint64_t count) {
      return Mix(Mix(Mix(0, from), task.kind == PLAIT_ALLTOALLV ? to : other), count);
    };
    sum += term(self, partner, counts.sends[other]) - term(partner, self, counts.expects[other]);
  }
  return sum;
}

// `all` has a row for each rank: what it sends, then what it expects.
[[noreturn]] void ReportCounts(const plait_task& task, const uint64_t* all, int size) {
  const std::string call = Describe(Unpack(*task.fingerprint));
  const auto row = [&](int rank) { return all + size_t{2} * size * rank; };
  for (int a = 0; a < size; ++a) {
    for (int b = 0; b < size; ++b) {
      if (task.kind == PLAIT_ALLTOALLV && row(a)[b] != row(b)[size + a]) {
        Fail(PLAIT_ERROR_MISMATCH, "ranks disagree on the counts of ", call, ": rank ", a,
             " sends ", row(a)[b], " elements to rank ", b, ", which expects ", row(b)[size + a]);
      }
      if (task.kind != PLAIT_ALLTOALLV && row(0)[b] != row(a)[b]) {
        Fail(PLAIT_ERROR_MISMATCH, "ranks disagree on the counts of ", call, ": the block of rank ",
             b, " has ", row(0)[b], " elements on rank 0 but ", row(a)[b], " on rank ", a);
      }
    }
  }
  Fail(PLAIT_ERROR_SYSTEM, "the backend garbled the counts of ", call);
}

}  // namespace

plait_task Uint64Task(plait_kind kind, const void* input, void* output, uint64_t count,
                      const plait_task& whole) {
  return {.struct_size = sizeof(plait_task),
          .kind = kind,
          .input = input,
          .output = output,
          .count = count,
          .type = PLAIT_UINT64,
          .scale = 1,
          .element_bytes = sizeof(uint64_t),
          .fingerprint = whole.fingerprint};
}

// One word decides. Only a disagreement pays for gathering the counts themselves.
Routine CompareCounts(Team& team, const plait_task& task) {
  uint64_t imbalance = Imbalance(team, task);
  const plait_task sum = Uint64Task(PLAIT_ALLREDUCE, &imbalance, &imbalance, 1, task);
  co_await RunUnchecked(team, sum);
  if (imbalance == 0) co_return;

  const uint64_t size = team.size();
  uint64_t* all = team.HostArray<uint64_t>(2 * size * size).data();
  uint64_t* own = all + 2 * size * team.rank();
  std::copy_n(CountsOf(task).sends, size, own);
  std::copy_n(CountsOf(task).expects, size, own + size);
  const plait_task gather = Uint64Task(PLAIT_ALLGATHER, own, all, 2 * size, task);
  co_await RunUnchecked(team, gather);
  ReportCounts(task, all, team.size());
}

}  // namespace plait::core
