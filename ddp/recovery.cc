// Moves a reducer to the group that a shrink, an admission or a join has made.
#include <algorithm>

#include "ddp/state.h"

namespace plait::ddp {
namespace {

// The root's count of steps, and then each bucket's number of parameters and their numbers.
std::vector<uint64_t> Flatten(uint64_t steps, const std::vector<Bucket>& buckets,
                              size_t parameters) {
  std::vector<uint64_t> words{steps};
  for (const Bucket& bucket : buckets) {
    words.push_back(bucket.parameters.size());
    words.insert(words.end(), bucket.parameters.begin(), bucket.parameters.end());
  }
  words.resize(2 * parameters + 2);  // Every rank has this many, and a 0 ends the list.
  return words;
}

std::vector<Bucket> PlanIn(const std::vector<uint64_t>& words,
                           std::span<const Parameter> parameters) {
  std::vector<Bucket> plan;
  for (size_t at = 1; words.at(at) != 0;) {
    Bucket& bucket = plan.emplace_back(Bucket{.index = plan.size()});
    for (uint64_t left = words[at++]; left != 0; --left) {
      const uint64_t number = words.at(at++);
      if (number >= parameters.size()) {
        throw Error(PLAIT_ERROR_MISMATCH, "the root's buckets hold an unknown parameter");
      }
      bucket.type = parameters[number].type;
      bucket.count += parameters[number].count;
      bucket.parameters.push_back(number);
    }
  }
  if (!plan.empty()) plan.back().is_last = true;
  return plan;
}

}  // namespace

void Reducer::State::Attach(const Group& group) {
  if (!comm.blocks()) {
    throw Error(
        PLAIT_ERROR_UNSUPPORTED,
        "with before_following, the model may have taken a step that failed; it cannot recover");
  }
  has_stale_buckets |= comm.has_failed();
  comm.Attach(group);
  Reset();
  broadcast = {};  // Its buffer may be stale, as the buckets are.
}

void Reducer::State::ReplaceBuckets(std::vector<Bucket> plan, void* stream) {
  gathered.assign(parameters.size(), {});
  for (Bucket& bucket : plan) bucket.data.reset();
  if (memory.provider() != nullptr) FreeBuckets(stream);
  SetLayout(Layout::Make(parameters, std::move(plan), memory));
  has_stale_buckets = false;
}

bool Reducer::Recover(const Group& survivors, void* stream) {
  State& state = *state_;
  state.Attach(survivors);
  return state.AbortOnError([&] {
    std::vector<uint64_t> steps(state.comm.size(), state.steps);
    state.comm.PostAllgather(steps);
    state.comm.AwaitAll();
    const uint64_t whole = std::ranges::max(steps);
    if (whole == state.steps + 1 && state.is_averaged) {
      state.Commit(stream);
      return true;
    }
    if (whole != state.steps) {
      throw Error(PLAIT_ERROR_MISMATCH,
                  "a survivor has taken " + std::to_string(whole) + " training steps, but rank " +
                      std::to_string(state.comm.rank()) + " only " + std::to_string(state.steps) +
                      "; do they recover the same model?");
    }
    state.is_averaged = false;
    state.last_trained = std::min(state.last_trained, whole);
    state.ReplaceBuckets(state.layout.buckets, stream);
    return false;
  });
}

void Reducer::Regroup(const Group& group, int32_t root, void* stream) {
  State& state = *state_;
  if (group && (root < 0 || root >= group.size())) {
    throw Error(PLAIT_ERROR_INVALID, "the root is " + std::to_string(root) + ", in a group of " +
                                         std::to_string(group.size()));
  }
  state.Attach(group);
  state.AbortOnError([&] {
    const uint64_t identity =
        VerifyAgainst(state.comm, root, state.parameters, state.own_rules.bytes);
    const std::vector<Bucket>& own = state.layout.buckets;
    std::vector<uint64_t> words = Flatten(state.steps, own, state.parameters.size());
    const std::span whole = std::as_writable_bytes(std::span(words));
    state.comm.PostOnHost(plait::Broadcast(whole.data(), whole.size(), root), whole);
    // The root must hear of a rank that was refused, though a broadcast need not tell it.
    state.comm.PostBarrier();
    state.comm.AwaitAll();

    std::vector<Bucket> plan = PlanIn(words, state.parameters);
    if (state.has_stale_buckets ||
        !std::ranges::equal(own, plan, {}, &Bucket::parameters, &Bucket::parameters)) {
      state.ReplaceBuckets(std::move(plan), stream);
    }
    state.identity = identity;
    state.steps = state.last_trained = words[0];
    state.checksum = 0;
    state.is_averaged = false;
  });
}

}  // namespace plait::ddp
