// The start of every collective, and the inline route. All of it is compiled once for
// each kind, since a small call's time is mostly its instructions.
#include "plugins/shm/collectives.h"
#include "plugins/shm/copy.h"
#include "plugins/shm/payload.h"

namespace plait::shm {

// The kinds that fit plan.h's pattern. The core builds any other from sends and receives.
constinit const std::array<Collectives::Starter, core::kKinds.size()> Collectives::kStarters =
    []<plait_kind... Kinds>(std::integer_sequence<plait_kind, Kinds...> /*unused*/) noexcept {
      std::array<Starter, core::kKinds.size()> starters{};
      ((starters[Kinds] = StartAs<Kinds>), ...);
      return starters;
    }(std::integer_sequence<plait_kind, PLAIT_BARRIER, PLAIT_BROADCAST, PLAIT_ALLREDUCE,
                            PLAIT_REDUCE, PLAIT_ALLGATHER, PLAIT_ALLGATHERV, PLAIT_GATHER,
                            PLAIT_GATHERV, PLAIT_SCATTER, PLAIT_SCATTERV, PLAIT_REDUCE_SCATTER,
                            PLAIT_REDUCE_SCATTERV, PLAIT_ALLTOALL, PLAIT_ALLTOALLV>());

bool Collectives::Supports(plait_kind kind) {
  return static_cast<size_t>(kind) < kStarters.size() && kStarters[kind] != nullptr;
}

void Collectives::Start(const plait_task& task) {
  if (broken_) return CompleteWithFailure(task, PLAIT_ERROR_ABORTED, rank_, "the group has failed");
  kStarters[task.kind](*this, task);
}

template <plait_kind Kind>
void Collectives::StartAs(Collectives& self, const plait_task& task) {
  const int rank = self.rank_;
  const int size = self.size_;
  const Plan plan(task, core::kKinds[Kind], size);
  if (plan.rooted() && self.flat_) self.PrefetchAwaitedCell(plan);
  if (plan.reduces()) self.reduction_.Choose(task);
  const Payload payload(plan, size);
  // Inline, a rank reduces its children's inputs whole. On the other routes it reduces a share.
  const bool relays = plan.reduces() && !self.flat_;
  const uint64_t inputs = relays ? self.tree_.most_children() * self.reduction_.widening()
                          : plan.shares_result() ? std::max(size, 2)
                                                 : 2;
  const uint64_t cost = payload.bytes * inputs / 2;
  if (Kind == PLAIT_ALLTOALLV || cost > self.settings_.inline_bytes) return self.StartLarge(task);

  Cell& cell = self.NextCell();
  const auto put = [&](int receiver, ConstBytes block) {
    self.settings_.copy.Write({payload.In(cell, receiver), block.size()}, block.data());
  };
  if (plan.scatters() && !plan.shares_result()) {
    for (int receiver = 0; receiver < size; ++receiver) {
      if (receiver != rank || relays) put(receiver, plan.BlockFor(receiver));
    }
  } else if (Kind != PLAIT_BARRIER) {
    put(0, plan.input());
  }
  self.PublishCell(cell, task);
  self.task_ = &task;
  self.state_ = State::kInline;
  self.advance_ = AdvanceAs<Kind>;
  self.AdvanceInline(plan, Kind != PLAIT_BARRIER);
}

template <plait_kind Kind>
bool Collectives::AdvanceAs(Collectives& self) {
  return self.AdvanceInline(Plan(*self.task_, core::kKinds[Kind], self.size_),
                            Kind != PLAIT_BARRIER);
}

// In a rooted call one side goes ahead, so the cell that this rank needs is often written already.
// Fetching it now overlaps that with the writing of this rank's own.
void Collectives::PrefetchAwaitedCell(const Plan& plan) const {
  const int root = plan.task().peer;
  const int peer = rank_ != root ? root : static_cast<int>(root == 0 && size_ > 1);
  PrefetchPair(&segment_.cell(peer, plan.OnlySends(rank_) ? calls_ : calls_ + 1));
}

bool Collectives::AdvanceInline(const Plan& plan, bool has_data) {
  const bool goes_ahead = plan.OnlySends(rank_) && !settings_.strict;
  if (!(flat_ ? CompareFingerprints(goes_ahead ? calls_ - 1 : calls_) : AgreeOverTree())) {
    return state_ == State::kIdle;
  }
  // The next call's cell arrives while the caller is on its way to that call.
  PrefetchPairForWrite(&NextCell());
  if (has_data && plan.HasOutput(rank_)) ReadCells(plan);
  Finish();
  return true;
}

void Collectives::ReadCells(const Plan& plan) {
  if (plan.reduces() && !flat_) return ReduceChildren(tree_.root(), rank_, plan.output());
  const Payload payload(plan, size_);
  for (int sender = plan.first_sender(); sender <= plan.last_sender(); ++sender) {
    std::byte* const block = payload.In(CellOf(sender), rank_);
    const std::byte* const own =
        (plan.shares_result() ? plan.input() : plan.BlockFor(rank_)).data();
    if (plan.reduces()) {
      sources_[sender] = sender != rank_ ? block : own;
    } else if (sender == rank_) {
      Copy(plan.BlockFrom(sender), own);
    } else {
      settings_.copy.Read(plan.BlockFrom(sender), block, plan.readers());
    }
  }
  if (!plan.reduces()) return;
  const Bytes output = plan.output();
  void* const target = output.data();
  reduction_.InOnePass(sources_.data(), {&target, 1}, output.size());
  if (plan.readers() != Readers::kOne) return;
  for (int sender = 0; sender < size_; ++sender) {
    if (sender != rank_)
      settings_.copy.DirtyLines({payload.In(CellOf(sender), rank_), output.size()});
  }
}

}  // namespace plait::shm
