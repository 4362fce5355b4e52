// The start of every collective, and the route through the cells. All of it is compiled once for
// each kind, since a small call's time is mostly its instructions.
#include "plugins/shm/collectives.h"
#include "plugins/shm/copy.h"

namespace plait::shm {
namespace {

// How a giver's blocks lie in its cell.
struct Payload {
  Payload(const Plan& plan, int ranks)
      : lane_bytes(plan.spreads() && !plan.shares() ? plan.LongestBlock() : 0),
        bytes(plan.shares() ? plan.bytes() : plan.LongestBlock() * (plan.spreads() ? ranks : 1)) {}

  // One that needs several cache lines anyway starts on one.
  std::byte* In(Cell& cell, int taker) const {
    constexpr uint64_t kStart = offsetof(Cell, payload);
    return cell.payload.data() + (bytes <= kLine - kStart ? 0 : 64 - kStart) + taker * lane_bytes;
  }

  uint64_t lane_bytes;  // 0 if all take the same.
  uint64_t bytes;
};

}  // namespace

void Collectives::Start(const plait_task& task) {
  static constexpr auto kStarts = []<size_t... Kinds>(std::index_sequence<Kinds...> /*unused*/) {
    return std::array{StartAs<Kinds + PLAIT_BARRIER>...};
  }(std::make_index_sequence<PLAIT_ALLTOALLV>());
  if (broken_) return CompleteWithFailure(task, PLAIT_ERROR_ABORTED, rank_, "the group has failed");
  kStarts[task.kind - PLAIT_BARRIER](*this, task);
}

template <plait_kind Kind>
void Collectives::StartAs(Collectives& self, const plait_task& task) {
  const int rank = self.rank_;
  const int size = self.size_;
  const Plan plan(task, Kind, size);
  if (plan.rooted()) self.FetchAwaitedCell(plan);
  if (plan.reduces() && self.kernel_for_ != std::pair(task.type, task.reduction)) {
    self.kernel_for_ = {task.type, task.reduction};
    self.kernel_ = host->reduce_kernel(task.type, task.reduction);
  }
  const Payload payload(plan, size);
  // Sharing results would have spared most of the reading.
  const uint64_t cost = plan.shares() ? payload.bytes * std::max(size, 2) / 2 : payload.bytes;
  if (Kind == PLAIT_ALLTOALLV || cost > self.settings_.inline_bytes) return self.StartLarge(task);

  Cell& cell = self.CellOf(rank, self.calls_ + 1);
  const auto put = [&](int taker, ConstBytes block) {
    self.settings_.handover.Put({payload.In(cell, taker), block.size()}, block.data());
  };
  if (plan.spreads() && !plan.shares()) {
    for (int taker = 0; taker < size; ++taker) {
      if (taker != rank) put(taker, plan.BlockFor(taker));
    }
  } else if (Kind != PLAIT_BARRIER) {
    put(0, plan.input());
  }
  self.Open(cell, task);
  self.task_ = &task;
  self.route_ = Route::kInCell;
  self.advance_ = AdvanceAs<Kind>;
  self.AdvanceInCell(plan, Kind != PLAIT_BARRIER);
}

template <plait_kind Kind>
bool Collectives::AdvanceAs(Collectives& self) {
  return self.AdvanceInCell(Plan(*self.task_, Kind, self.size_), Kind != PLAIT_BARRIER);
}

// Where one side goes ahead, what the other waits for is often there already. So its trip can
// overlap the writing of this rank's cell.
void Collectives::FetchAwaitedCell(const Plan& plan) const {
  const int root = plan.task().peer;
  const int peer = rank_ != root ? root : static_cast<int>(root == 0 && size_ > 1);
  FetchLines(&CellOf(peer, plan.OnlySends(rank_) ? calls_ : calls_ + 1));
}

bool Collectives::AdvanceInCell(const Plan& plan, bool has_data) {
  const bool goes_ahead = plan.OnlySends(rank_) && !settings_.strict;
  if (!Meet(goes_ahead ? calls_ - 1 : calls_)) return route_ == Route::kIdle;
  // While the caller is on its way to the next call.
  ClaimLines(&CellOf(rank_, calls_ + 1));
  if (has_data && plan.Gets(rank_)) TakeFromCells(plan);
  Finish();
  return true;
}

void Collectives::TakeFromCells(const Plan& plan) {
  const Payload payload(plan, size_);
  for (int giver = plan.first_giver(); giver <= plan.last_giver(); ++giver) {
    std::byte* const block = payload.In(CellOf(giver), rank_);
    const std::byte* const own = (plan.shares() ? plan.input() : plan.BlockFor(rank_)).data();
    if (plan.reduces()) {
      sources_[giver] = giver != rank_ ? block : own;
    } else if (giver == rank_) {
      Copy(plan.BlockFrom(giver), own);
    } else {
      settings_.handover.Take(plan.BlockFrom(giver), block, plan.readers());
    }
  }
  if (!plan.reduces()) return;
  const Bytes output = plan.output();
  targets_[0] = output.data();
  Reduce(1, output.size());
  if (plan.readers() != Readers::kOne) return;
  for (int giver = 0; giver < size_; ++giver) {
    if (giver != rank_) settings_.handover.Spoil({payload.In(CellOf(giver), rank_), output.size()});
  }
}

}  // namespace plait::shm
