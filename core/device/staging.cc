#include "core/device/staging.h"

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "core/operation/blocks.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

struct Header {
  uint64_t bytes;
  uint64_t number;
};

struct Envelope {
  int peer;
  uint32_t channel;
  uint32_t tag;
};

template <typename T>
Executor::Round PostMessage(DeviceOp& op, const Envelope& envelope, std::span<T> data) {
  plait_task task{.kind = std::is_const_v<T> ? PLAIT_SEND : PLAIT_RECV,
                  .count = data.size_bytes(),
                  .peer = envelope.peer,
                  .tag = envelope.tag,
                  .scale = 1,
                  .channel = envelope.channel,
                  .element_bytes = 1};
  if constexpr (std::is_const_v<T>) {
    task.input = data.data();
  } else {
    task.output = data.data();
  }
  op.executor.Add(task);
  return op.executor.Post();
}

// A message's pieces, and the two host buffers that they take turns in.
class Pieces {
 public:
  Pieces(DeviceOp& op, uint64_t bytes)
      : bytes_(bytes),
        piece_(std::clamp<uint64_t>(bytes, 1, op.tuning.stage_bytes / 4)),
        host_(op.stream.Scratch(Device::Place::kHost, 2 * piece_)) {}

  uint64_t count() const { return PieceCount(bytes_, piece_); }
  template <typename Byte>
  std::span<Byte> Of(std::span<Byte> whole, uint64_t index) const {
    return Piece(whole.first(bytes_), index, piece_);
  }
  Bytes OnHost(uint64_t index) const {
    return host_.subspan(index % 2 * piece_, PieceBytes(bytes_, index, piece_));
  }

 private:
  uint64_t bytes_;
  uint64_t piece_;
  Bytes host_;
};

// A place in the queue of receives from one source.
class Turn {
 public:
  Turn(std::list<DeviceOp*>& queue, DeviceOp& op)
      : queue_(queue), place_(queue.insert(queue.end(), &op)) {
    op.awaits_turn = place_ != queue.begin();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    queue_.erase(place_);
    if (!queue_.empty()) Staging::EndWait(*queue_.front());
  }

 private:
  std::list<DeviceOp*>& queue_;
  std::list<DeviceOp*>::iterator place_;
};

Routine StagedSend(DeviceOp& op, uint32_t number) {
  const plait_task& task = op.task;
  const Header header{Input(task).size(), number};
  co_await PostMessage(op, {task.peer, kHeaderChannel, task.tag}, std::span(&header, 1));
  co_await op.executor.Until([&op] { return op.executor.StreamReady(); });
  if (header.bytes == 0) co_return;
  co_await PostMessage(op, {task.peer, kReadyToSendChannel, number}, ConstBytes());
  uint64_t wanted = 0;
  co_await PostMessage(op, {task.peer, kClearToSendChannel, number}, std::span(&wanted, 1));
  const Pieces pieces(op, std::min(wanted, header.bytes));
  op.stream.Copy(pieces.Of(Input(task), 0), pieces.OnHost(0));
  for (uint64_t index = 0; index < pieces.count(); ++index) {
    co_await op.executor.UntilDrained();
    op.stream.Copy(pieces.Of(Input(task), index + 1), pieces.OnHost(index + 1));
    co_await PostMessage(op, {task.peer, kDataChannel, number}, ConstBytes(pieces.OnHost(index)));
  }
}

Routine StagedRecv(DeviceOp& op, std::map<int, std::list<DeviceOp*>>& queues) {
  const plait_task& task = op.task;
  Header header{};
  co_await PostMessage(op, {task.peer, kHeaderChannel, task.tag}, std::span(&header, 1));
  const int source = op.executor.received.source;
  const auto number = static_cast<uint32_t>(header.number);
  co_await op.executor.Until([&op] { return op.executor.StreamReady(); });
  if (header.bytes != 0) {
    co_await PostMessage(op, {source, kReadyToSendChannel, number}, Bytes());
    const Turn turn(queues[source], op);
    co_await op.executor.Until([&op] { return !op.awaits_turn; });
    const uint64_t wanted = std::min<uint64_t>(header.bytes, Output(task).size());
    const Pieces pieces(op, wanted);
    co_await PostMessage(op, {source, kClearToSendChannel, number}, std::span(&wanted, 1));
    for (uint64_t index = 0; index < pieces.count(); ++index) {
      co_await PostMessage(op, {source, kDataChannel, number}, pieces.OnHost(index));
      co_await op.executor.UntilDrained();
      op.stream.Copy(pieces.OnHost(index), pieces.Of(Output(task), index));
    }
  }
  op.executor.received.bytes = header.bytes;
}

// `number` counts the messages with this peer and direction.
Routine CompareSides(DeviceOp& check, uint32_t number) {
  const plait_task& task = check.task;
  const bool sends = task.kind == PLAIT_SEND;
  const bool confirms = check.awaits_turn;
  const Envelope length{task.peer, kLengthChannel, number};
  const std::array<uint64_t, 2> own{task.count * task.element_bytes, task.capture != 0 ? 1U : 0};
  std::array<uint64_t, 2> sent = own;
  if (sends) co_await PostMessage(check, length, std::span(own.data(), own.size()));
  if (!sends) co_await PostMessage(check, length, std::span(sent.data(), sent.size()));
  if (sent[0] != own[0]) {
    Fail(PLAIT_ERROR_MISMATCH, "it receives ", own[0], " bytes, but rank ", task.peer, " sent ",
         sent[0], "; give both sides the same length");
  }
  if (sent[1] != own[1]) {
    Fail(PLAIT_ERROR_MISMATCH, "only one side of a message from rank ", task.peer,
         " is being captured into a graph; capture both");
  }
  if (!confirms) co_return;
  co_await check.executor.Until([&check] { return !check.awaits_turn; });
  const Envelope confirmation{task.peer, kConfirmationChannel, number};
  if (sends) co_await PostMessage(check, confirmation, ConstBytes());
  if (!sends) co_await PostMessage(check, confirmation, Bytes());
}

Routine ExchangeConfirmation(DeviceOp& check, Executor::Received received) {
  const plait_task& task = check.task;
  uint64_t bytes = task.count * task.element_bytes;
  if (task.kind == PLAIT_SEND) {
    co_return co_await PostMessage(check, {task.peer, kConfirmationChannel, task.tag},
                                   std::span<const uint64_t>(&bytes, 1));
  }
  co_await PostMessage(check, {received.source, kConfirmationChannel, task.tag},
                       std::span(&bytes, 1));
  if (bytes == received.bytes) co_return;
  Fail(PLAIT_ERROR_MISMATCH, "the backend received ", received.bytes, " bytes, but rank ",
       received.source, " sent ", bytes, "; give both sides the same length");
}

}  // namespace

void Staging::Add(DeviceOp& op, Transport& transport) {
  Start(op, transport,
        op.task.kind == PLAIT_SEND ? StagedSend(op, sent_++) : StagedRecv(op, receives_by_source_));
}

void Staging::Compare(DeviceOp& op, Transport& transport, bool confirms) {
  op.check->awaits_turn = confirms;
  Start(*op.check, transport, CompareSides(*op.check, compared_[{op.task.peer, op.task.kind}]++));
}

void Staging::Confirm(DeviceOp& op, Transport& transport) {
  Start(*op.check, transport, ExchangeConfirmation(*op.check, op.executor.received));
}

void Staging::EndWait(DeviceOp& op) {
  if (std::exchange(op.awaits_turn, false) && op.executor.wake) op.executor.wake();
}

void Staging::Start(DeviceOp& op, Transport& transport, Routine routine) {
  ops_.Add(op);
  op.runner = DeviceOp::Runner::kStaging;
  op.executor.Start(transport, std::move(routine));
  op.executor.Step();
}

bool Staging::Progress() {
  bool moved = false;
  ops_.ForEachReady([&](DeviceOp& op) { moved |= op.executor.Step(); });
  return ops_.Sweep([&](DeviceOp& op) { owner_.OnFinished(op); }) || moved;
}

}  // namespace plait::core
