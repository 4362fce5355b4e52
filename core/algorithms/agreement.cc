// Finds out whether the ranks are making the same call, in exchanges that do not depend on it.
#include <algorithm>
#include <cstring>

#include "core/algorithms/two_level.h"
#include "core/operation/fingerprint.h"
#include "core/text/hash.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

struct Witness {
  plait_fingerprint fingerprint;
  int64_t rank;
};

// The least and the greatest fingerprint seen, each with the lowest rank that has it.
struct Extremes {
  Witness least;
  Witness greatest;
};

int Compare(const Witness& a, const Witness& b) {
  return std::memcmp(&a.fingerprint, &b.fingerprint, sizeof(plait_fingerprint));
}

void Keep(Witness& kept, const Witness& other, int direction) {
  const int order = Compare(other, kept);
  if (order == 0 ? other.rank < kept.rank : (order > 0) == (direction > 0)) kept = other;
}

// A rank states what it will give to each rank and what it expects from each. In all but the
// all-to-all, both are the counts that every rank must share.
struct Claims {
  const uint64_t* gives;
  const uint64_t* expects;
};

Claims ClaimsOf(const plait_task& task) {
  const uint64_t* shared = task.input_counts != nullptr ? task.input_counts : task.output_counts;
  return {shared, task.kind == PLAIT_ALLTOALLV ? task.output_counts : shared};
}

// Sums to zero over the ranks if their claims fit, and almost surely not otherwise.
uint64_t Imbalance(const Context& context, const plait_task& task) {
  const Claims claims = ClaimsOf(task);
  const int self = context.rank();
  uint64_t sum = 0;
  for (int other = 0; other < context.size(); ++other) {
    const int partner = task.kind == PLAIT_ALLTOALLV ? other : context.RankAt(1);
    const auto term = [&](int from, int to, uint64_t count) {
      return task.kind == PLAIT_ALLTOALLV ? Mix(Mix(Mix(0, from), to), count)
                                          : Mix(Mix(Mix(0, from), other), count);
    };
    sum += term(self, partner, claims.gives[other]) - term(partner, self, claims.expects[other]);
  }
  return sum;
}

// `all` has a row for each rank: what it gives, then what it expects.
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

// Dissemination: in round k a rank tells the one 2^k ahead all that it has heard. Hearing of a rank
// twice changes nothing, so any number of ranks needs ceil(log2 N) rounds.
Routine Disseminate(Context& context, Extremes& seen) {
  Extremes heard{};
  for (int distance = 1; distance < context.size(); distance *= 2) {
    context.Recv(context.RankAt(-distance), std::as_writable_bytes(std::span(&heard, 1)));
    context.Send(context.RankAt(distance), std::as_bytes(std::span(&seen, 1)));
    co_await context.Post();
    Keep(seen.least, heard.least, -1);
    Keep(seen.greatest, heard.greatest, 1);
  }
}

// Only the first rank of each host uses the network.
Routine DisseminateByHost(Context& context, Extremes& seen) {
  // The same on every rank, so that shm's own check leaves the verdict to this one.
  static constexpr plait_fingerprint kBlank{};
  constexpr plait_task kBytes{.element_bytes = 1, .fingerprint = &kBlank};
  const Topology& hosts = *context.hosts();
  const bool leads = hosts.local_rank() == 0;
  const std::span<Witness> local = context.ScratchOf<Witness>(hosts.local_size());
  co_await context.PostLocal(LocalStep(kBytes, PLAIT_GATHER, &seen.least,
                                       leads ? local.data() : nullptr, sizeof(Witness)));
  if (leads) {
    for (const Witness& witness : local) {
      Keep(seen.least, witness, -1);
      Keep(seen.greatest, witness, 1);
    }
    const Context::Among among(context, Rail(context, 0));
    co_await Disseminate(context, seen);
  }
  co_await LocalBroadcast(context, kBytes, std::as_writable_bytes(std::span(&seen, 1)));
}

}  // namespace

plait_task WordsTask(plait_kind kind, const void* input, void* output, uint64_t count,
                     const plait_task& served) {
  return {.struct_size = sizeof(plait_task),
          .kind = kind,
          .input = input,
          .output = output,
          .count = count,
          .type = PLAIT_UINT64,
          .scale = 1,
          .element_bytes = sizeof(uint64_t),
          .fingerprint = served.fingerprint};
}

Routine CompareFingerprints(Context& context, const plait_fingerprint& own) {
  Extremes seen{{own, context.rank()}, {own, context.rank()}};
  if (context.hosts() != nullptr) {
    co_await DisseminateByHost(context, seen);
  } else {
    co_await Disseminate(context, seen);
  }
  if (Compare(seen.least, seen.greatest) == 0) co_return;
  throw Error(
      PLAIT_ERROR_MISMATCH,
      DescribeMismatch(static_cast<int>(seen.least.rank), Unpack(seen.least.fingerprint),
                       static_cast<int>(seen.greatest.rank), Unpack(seen.greatest.fingerprint)));
}

// One word decides. Only a disagreement pays for gathering the counts themselves.
Routine CompareCounts(Context& context, const plait_task& task) {
  uint64_t imbalance = Imbalance(context, task);
  const plait_task sum = WordsTask(PLAIT_ALLREDUCE, &imbalance, &imbalance, 1, task);
  co_await RunUnchecked(context, sum);
  if (imbalance == 0) co_return;

  const uint64_t size = context.size();
  uint64_t* all = context.ScratchOf<uint64_t>(2 * size * size).data();
  uint64_t* own = all + 2 * size * context.rank();
  std::copy_n(ClaimsOf(task).gives, size, own);
  std::copy_n(ClaimsOf(task).expects, size, own + size);
  const plait_task gather = WordsTask(PLAIT_ALLGATHER, own, all, 2 * size, task);
  co_await RunUnchecked(context, gather);
  ReportCounts(task, all, context.size());
}

}  // namespace plait::core
