#include "ddp/handshake.h"

#include <compare>

namespace plait::ddp {
namespace {

constexpr auto kJoined = static_cast<uint64_t>(Turn::kEnd);

std::string Named(size_t rank) { return "rank " + std::to_string(rank); }

std::string Doing(const Handshake::Intent& intent) {
  if (intent.continues != 0) return " is in a further backward pass of its last batch";
  return intent.turn == static_cast<uint64_t>(Turn::kBroadcast)
             ? " is broadcasting buffers, as a forward pass does"
             : " is averaging gradients";
}

}  // namespace

template <typename Call>
void Handshake::WithStepInErrors(Call call) const {
  try {
    call();
  } catch (const Error& error) {
    if (error.status() == PLAIT_ERROR_ABORTED || error.status() == PLAIT_ERROR_INVALID) throw;
    throw Error(error.status(), "not every rank began training step " + std::to_string(step_) +
                                    ": " + error.what() +
                                    ". If that rank had finished its batches, it must join");
  }
}

void Handshake::Post(const Intent& intent, uint64_t step, void* stream) {
  step_ = step;
  intents_.assign(comm_.size(), intent);
  WithStepInErrors([&] {
    comm_.PostMarker(stream);
    comm_.PostAllgather(intents_);
  });
}

void Handshake::RequireSameIntent(size_t leader, size_t rank) const {
  const Intent& first = intents_[leader];
  const Intent& intent = intents_[rank];
  if (intent.checksum != first.checksum) {
    throw Error(
        PLAIT_ERROR_MISMATCH,
        "the models of " + Named(leader) + " and " + Named(rank) +
            " have diverged; put no collective between the backward pass and the optimizer's step");
  }
  if (intent.turn == first.turn && intent.continues == first.continues) return;
  const char* const advice =
      intent.continues != first.continues
          ? "; every rank must run the same number of backward passes"
          : "; a rank that evaluates alone must use the model without its wrapper";
  throw Error(PLAIT_ERROR_MISMATCH, "at training step " + std::to_string(step_) + ", " +
                                        Named(leader) + Doing(first) + ", but " + Named(rank) +
                                        Doing(intent) + advice);
}

Handshake::Outcome Handshake::Await() {
  WithStepInErrors([&] { comm_.AwaitFirstOnHost(); });
  std::optional<size_t> leader;
  std::optional<size_t> joined;
  size_t last_active = 0;
  int32_t active = 0;
  for (size_t rank = 0; rank < intents_.size(); ++rank) {
    const Intent& intent = intents_[rank];
    if (intent.identity != intents_[0].identity) {
      throw Error(PLAIT_ERROR_MISMATCH,
                  "rank 0 and " + Named(rank) +
                      " are at different models; give each model a group of its own");
    }
    if (intent.uneven != intents_[0].uneven || intent.root != intents_[0].root) {
      throw Error(PLAIT_ERROR_MISMATCH,
                  "rank 0 and " + Named(rank) + " have different settings for joining");
    }
    if (intent.turn == kJoined) {
      joined = joined.value_or(rank);
      continue;
    }
    ++active;
    leader = leader.value_or(rank);
    RequireSameIntent(*leader, rank);
    last_active = rank;
  }
  const bool highest = intents_[0].root == static_cast<uint64_t>(Root::kHighest);
  if (!leader) {
    size_t latest = 0;
    for (size_t rank = 1; rank < intents_.size(); ++rank) {
      const auto order = intents_[rank].last_trained <=> intents_[latest].last_trained;
      if (std::is_gt(order) || (std::is_eq(order) && highest)) latest = rank;
    }
    return {Turn::kEnd, 0, static_cast<int32_t>(latest), 0};
  }
  if (joined && intents_[0].uneven == static_cast<uint64_t>(Uneven::kThrow)) {
    throw FinishedEarly(PLAIT_ERROR_MISMATCH,
                        Named(*joined) + " finished its batches before training step " +
                            std::to_string(step_) + ", which ends training on every rank");
  }
  const size_t root = highest ? last_active : *leader;
  const Intent& lead = intents_[root];
  return {static_cast<Turn>(lead.turn), active, static_cast<int32_t>(root), lead.sizes};
}

}  // namespace plait::ddp
