#include "core/device/relay.h"

#include <algorithm>
#include <utility>

#include "core/algorithms/local.h"
#include "core/operation/blocks.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

struct Announcement {
  uint64_t bytes;
  uint64_t number;
};

struct Route {
  int peer;
  uint32_t channel;
  uint32_t tag;
};

template <typename T>
Work::Pause Move(Work& work, const Route& route, std::span<T> data) {
  plait_task task{.kind = std::is_const_v<T> ? PLAIT_SEND : PLAIT_RECV,
                  .count = data.size_bytes(),
                  .peer = route.peer,
                  .tag = route.tag,
                  .scale = 1,
                  .channel = route.channel,
                  .element_bytes = 1};
  if constexpr (std::is_const_v<T>) {
    task.input = data.data();
  } else {
    task.output = data.data();
  }
  work.Add(task);
  return work.Post();
}

class Pieces {
 public:
  Pieces(Work& work, uint64_t bytes)
      : bytes_(bytes),
        piece_(std::clamp<uint64_t>(bytes, 1, work.stage_bytes() / 4)),
        host_(work.Scratch(Device::Place::kHost, 2 * piece_)) {}

  uint64_t count() const { return PieceCount(bytes_, piece_); }
  template <typename Byte>
  std::span<Byte> Of(std::span<Byte> whole, uint64_t index) const {
    return Piece(whole.first(bytes_), index, piece_);
  }
  Bytes OnHost(uint64_t index) const {
    return host_.subspan(index % 2 * piece_,
                         std::min(piece_, bytes_ - std::min(bytes_, index * piece_)));
  }

 private:
  uint64_t bytes_;
  uint64_t piece_;
  Bytes host_;
};

// A place in the line of receives from one source.
class Turn {
 public:
  Turn(std::list<Work*>& line, Work& work) : line_(line), place_(line.insert(line.end(), &work)) {
    work.parked = place_ != line.begin();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    line_.erase(place_);
    if (line_.empty()) return;
    Work& next = *line_.front();
    if (std::exchange(next.parked, false) && next.wake) next.wake();
  }

 private:
  std::list<Work*>& line_;
  std::list<Work*>::iterator place_;
};

Routine Send(Work& work, uint32_t number) {
  const plait_task& task = work.task();
  const Announcement announcement{Input(task).size(), number};
  co_await Move(work, {task.peer, kAnnouncementChannel, task.tag}, std::span(&announcement, 1));
  co_await work.Until([&work] { return work.Ready(); });
  if (announcement.bytes == 0) co_return;
  co_await Move(work, {task.peer, kReadinessChannel, number}, ConstBytes());
  uint64_t wanted = 0;
  co_await Move(work, {task.peer, kDemandChannel, number}, std::span(&wanted, 1));
  const Pieces pieces(work, std::min(wanted, announcement.bytes));
  work.Copy(pieces.Of(Input(task), 0), pieces.OnHost(0));
  for (uint64_t index = 0; index < pieces.count(); ++index) {
    co_await work.Until([&work] { return work.Drained(); });
    work.Copy(pieces.Of(Input(task), index + 1), pieces.OnHost(index + 1));
    co_await Move(work, {task.peer, kPieceChannel, number}, ConstBytes(pieces.OnHost(index)));
  }
}

Routine Receive(Work& work, std::map<int, std::list<Work*>>& lines) {
  const plait_task& task = work.task();
  Announcement announcement{};
  co_await Move(work, {task.peer, kAnnouncementChannel, task.tag}, std::span(&announcement, 1));
  const int source = work.received.source;
  const auto number = static_cast<uint32_t>(announcement.number);
  co_await work.Until([&work] { return work.Ready(); });
  if (announcement.bytes != 0) {
    co_await Move(work, {source, kReadinessChannel, number}, Bytes());
    const Turn turn(lines[source], work);
    co_await work.Until([&work] { return !work.parked; });
    const uint64_t wanted = std::min<uint64_t>(announcement.bytes, Output(task).size());
    const Pieces pieces(work, wanted);
    co_await Move(work, {source, kDemandChannel, number}, std::span(&wanted, 1));
    for (uint64_t index = 0; index < pieces.count(); ++index) {
      co_await Move(work, {source, kPieceChannel, number}, pieces.OnHost(index));
      co_await work.Until([&work] { return work.Drained(); });
      work.Copy(pieces.OnHost(index), pieces.Of(Output(task), index));
    }
  }
  work.received.bytes = announcement.bytes;
}

Routine ConfirmTransfer(Work& work) {
  const plait_task& task = work.task();
  const Work::Received received = work.received;
  uint64_t bytes = task.count * task.element_bytes;
  if (task.kind == PLAIT_SEND) {
    co_return co_await Move(work, {task.peer, kConfirmationChannel, task.tag},
                            std::span<const uint64_t>(&bytes, 1));
  }
  co_await Move(work, {received.source, kConfirmationChannel, task.tag}, std::span(&bytes, 1));
  work.received = received;
  if (bytes == received.bytes) co_return;
  Fail(PLAIT_ERROR_MISMATCH, "the backend received ", received.bytes, " bytes, but rank ",
       received.source, " sent ", bytes, "; give both sides the same length");
}

void Complete(const plait_task& task, const plait_outcome& outcome) {
  Task& held = Task::Of(&task);
  held.owner->OnComplete(held, outcome);
}

}  // namespace

void Relay::Add(Work& work) {
  const plait_task& task = work.task();
  work.Start(task.peer == work.rank() ? static_cast<Carrier&>(*this) : plugin_, [&](Work& started) {
    return task.kind == PLAIT_SEND ? Send(started, sent_++) : Receive(started, receives_by_source_);
  });
  Take(work);
}

void Relay::Confirm(Work& work) {
  work.Start(plugin_, ConfirmTransfer);
  Take(work);
}

void Relay::Take(Work& work) {
  work.wake = [this, entry = runnable_.insert(runnable_.end(), {&work, false})] {
    if (std::exchange(entry->waiting, false)) runnable_.splice(runnable_.end(), waiting_, entry);
  };
  work.Step();
}

bool Relay::Progress() {
  bool moved = false;
  for (size_t left = runnable_.size(); left > 0; --left) {
    const auto entry = runnable_.begin();
    Work& work = *entry->work;
    moved |= work.Step();
    if (work.Over()) {
      work.wake = nullptr;
      runnable_.erase(entry);
      owner_.OnWorkOver(work);
      moved = true;
      continue;
    }
    entry->waiting = work.awaits_carrier() || (work.parked && !work.fault());
    std::list<Entry>& list = entry->waiting ? waiting_ : runnable_;
    list.splice(list.end(), runnable_, entry);
  }
  return moved;
}

void Relay::Halt(Work& work, const Fault& fault) {
  work.Halt(fault);
  work.wake();
  if (work.task().peer != work.rank()) return;
  std::erase_if(unmatched_, [&](const auto& each) {
    if (!work.Owns(*each.second)) return false;
    Complete(*each.second, {.status = PLAIT_ERROR_ABORTED});
    return true;
  });
}

void Relay::Post(std::span<const plait_task* const> tasks) {
  const plait_task& task = *tasks.front();
  const MatchKey wanted(task.kind == PLAIT_SEND ? PLAIT_RECV : PLAIT_SEND, task.channel, task.tag);
  const auto oldest = unmatched_.lower_bound(wanted);
  if (oldest == unmatched_.end() || oldest->first != wanted) {
    unmatched_.emplace(MatchKey(task.kind, task.channel, task.tag), &task);
    return;
  }
  const plait_task& other = *oldest->second;
  unmatched_.erase(oldest);
  const ConstBytes data = Input(task.kind == PLAIT_SEND ? task : other);
  const Bytes room = Output(task.kind == PLAIT_SEND ? other : task);
  Copy(data.first(std::min(data.size(), room.size())), room);
  const plait_outcome outcome{.peer = task.peer, .bytes = data.size()};
  Complete(other, outcome);
  Complete(task, outcome);
}

}  // namespace plait::core
