// The start of every collective, and the inline route. All of it is compiled once for
// each kind, since a small call's time is mostly its instructions.
#include "plugins/shm/collectives.h"
#include "plugins/shm/copy.h"

namespace plait::shm {
namespace {

// How a sender's blocks lie in its cell.
struct Payload {
  Payload(const Plan& plan, int ranks)
      : stride(plan.scatters() && !plan.shares_result() ? plan.LongestBlock() : 0),
        bytes(plan.shares_result() ? plan.bytes()
                                   : plan.LongestBlock() * (plan.scatters() ? ranks : 1)) {}

  // A payload that does not fit beside the sequence number starts on a cache line.
  std::byte* In(Cell& cell, int receiver) const {
    constexpr uint64_t kStart = offsetof(Cell, payload);
    return cell.payload.data() + (bytes <= kLine - kStart ? 0 : 64 - kStart) + receiver * stride;
  }

  uint64_t stride;  // 0 if all receivers read the same block.
  uint64_t bytes;
};

}  // namespace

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
  if (plan.rooted()) self.PrefetchAwaitedCell(plan);
  if (plan.reduces() && self.kernel_for_ != std::pair(task.type, task.reduction)) {
    self.kernel_for_ = {task.type, task.reduction};
    self.kernel_ = host->reduce_kernel(task.type, task.reduction);
  }
  const Payload payload(plan, size);
  // Inline, each rank reduces every input whole. On the other routes it would reduce only a share.
  const uint64_t cost =
      plan.shares_result() ? payload.bytes * std::max(size, 2) / 2 : payload.bytes;
  if (Kind == PLAIT_ALLTOALLV || cost > self.settings_.inline_bytes) return self.StartLarge(task);

  Cell& cell = self.CellOf(rank, self.calls_ + 1);
  const auto put = [&](int receiver, ConstBytes block) {
    self.settings_.copy.Write({payload.In(cell, receiver), block.size()}, block.data());
  };
  if (plan.scatters() && !plan.shares_result()) {
    for (int receiver = 0; receiver < size; ++receiver) {
      if (receiver != rank) put(receiver, plan.BlockFor(receiver));
    }
  } else if (Kind != PLAIT_BARRIER) {
    put(0, plan.input());
  }
  self.PublishCell(cell, task);
  self.task_ = &task;
  self.route_ = Route::kInline;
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
  PrefetchPair(&CellOf(peer, plan.OnlySends(rank_) ? calls_ : calls_ + 1));
}

bool Collectives::AdvanceInline(const Plan& plan, bool has_data) {
  const bool goes_ahead = plan.OnlySends(rank_) && !settings_.strict;
  if (!CompareFingerprints(goes_ahead ? calls_ - 1 : calls_)) return route_ == Route::kIdle;
  // The next call's cell arrives while the caller is on its way to that call.
  PrefetchPairForWrite(&CellOf(rank_, calls_ + 1));
  if (has_data && plan.HasOutput(rank_)) ReadCells(plan);
  Finish();
  return true;
}

void Collectives::ReadCells(const Plan& plan) {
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
  targets_[0] = output.data();
  Reduce(1, output.size());
  if (plan.readers() != Readers::kOne) return;
  for (int sender = 0; sender < size_; ++sender) {
    if (sender != rank_)
      settings_.copy.DirtyLines({payload.In(CellOf(sender), rank_), output.size()});
  }
}

}  // namespace plait::shm
