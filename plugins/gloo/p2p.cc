#include "plugins/gloo/p2p.h"

#include <algorithm>
#include <functional>
#include <new>
#include <optional>
#include <utility>

#include "plugins/boundary/host.h"
#include "plugins/boundary/threads.h"

namespace plait::gloo_plugin {
namespace {

using namespace plait::plugin;

// Bounds what a peer holds of this rank's unexpected messages. The rest are offered.
constexpr uint64_t kMaxUndeliveredBytes = 4 << 20;

// About the memory that an unexpected message takes.
uint64_t EagerCost(const Record& message) { return message.bytes + 256; }

uint64_t& IdOf(const plait_task& send) { return *static_cast<uint64_t*>(send.scratch); }

void RequireWellFormed(bool condition, int rank) {
  if (condition) return;
  throw Error(PLAIT_ERROR_SYSTEM, "rank " + std::to_string(rank) + " sent a malformed frame");
}

}  // namespace

PointToPoint::PointToPoint(Pairs& pairs, Notifier& notifier)
    : pairs_(pairs), notifier_(notifier), peers_(pairs.context().size) {
  opened_.reserve(peers_.size());
}

template <typename Call>
void PointToPoint::Write(Peer& peer, Call call) {
  if (!peer.writable) return;
  const plugin::WithoutSigpipe without_sigpipe;
  try {
    call();
  } catch (const std::exception&) {
    peer.writable = false;
    notifier_.Notify();
  }
}

PointToPoint::Peer& PointToPoint::OpenPeer(int rank) {
  if (peers_[rank]) return *peers_[rank];
  auto fresh = std::make_unique<Peer>();
  fresh->stream = std::make_unique<Stream>(pairs_, rank, notifier_);
  Peer& peer = *(peers_[rank] = std::move(fresh));
  opened_.push_back(rank);
  try {
    const plugin::WithoutSigpipe without_sigpipe;
    peer.stream->Open();
  } catch (const Error&) {
    opened_.pop_back();
    peers_[rank].reset();
    throw;
  } catch (const std::exception& error) {
    Disconnect(rank, PLAIT_ERROR_PEER_LOST, error.what());
  }
  return peer;
}

bool PointToPoint::OpenPeersOf(const plait_task& task) {
  try {
    if (task.peer == PLAIT_ANY_SOURCE) {
      for (int rank = 0; opened_.size() + 1 < peers_.size(); ++rank) {
        if (rank != pairs_.context().rank) OpenPeer(rank);
      }
      return true;
    }
    const Peer& peer = OpenPeer(task.peer);
    if (peer.status == PLAIT_OK) return true;
    CompleteWithFailure(task, peer.status, task.peer, peer.why.c_str());
  } catch (const Error& limit) {
    CompleteWithFailure(task, limit.status(), -1, limit.what());
  }
  return false;
}

void PointToPoint::Post(const plait_task& task) {
  if (task.kind == PLAIT_SEND) {
    if (!OpenPeersOf(task)) return;
    IdOf(task) = next_id_++;
    std::map<uint64_t, Outgoing>& sends = peers_[task.peer]->sends;
    sends.emplace_hint(sends.end(), IdOf(task), Outgoing{&task});
    SendUnsent(task.peer);
    return;
  }
  Receive& receive = *new (task.scratch) Receive{};
  if (Matcher::Message* found = matcher_.FindMessage(KeyOf(task))) {
    const auto message = matcher_.RemoveMessage(*found);
    Match(task, message->source(), message->header, message->payload());
    SendUnsent(message->source());
  } else if (OpenPeersOf(task)) {
    receive.task = &task;
    matcher_.AddReceive(receive, KeyOf(task));
  }
}

void PointToPoint::Progress() {
  std::optional<plugin::WithoutSigpipe> without_sigpipe;
  for (const int rank : opened_) {
    Stream* const stream = peers_[rank]->stream.get();
    if (stream == nullptr || (stream->Front() == nullptr && stream->failure() == nullptr)) continue;
    if (!without_sigpipe) without_sigpipe.emplace();
    Read(rank);
  }
}

void PointToPoint::Read(int rank) {
  Peer& peer = *peers_[rank];
  const auto on_record = [&](const Record& record, std::span<const std::byte> payload) {
    OnRecord(rank, record, payload);
  };
  try {
    while (const Frame* frame = peer.stream->Front()) {
      peer.eager_delivered = frame->eager_received;
      RequireWellFormed(frame->body_bytes <= frame->body.size() &&
                            ForEachRecord({frame->body.data(), frame->body_bytes}, on_record),
                        rank);
      // The reply comes first, since the peer is waiting for it.
      SendUnsent(rank);
      peer.stream->Pop();
    }
  } catch (const Error& error) {
    return Disconnect(rank, error.status(), error.what());
  }
  if (const char* failure = peer.stream->failure();
      failure != nullptr && peer.stream->Front() == nullptr) {
    return Disconnect(rank, PLAIT_ERROR_PEER_LOST, failure);
  }
  SendUnsent(rank);
}

void PointToPoint::OnRecord(int rank, const Record& record, std::span<const std::byte> payload) {
  Peer& peer = *peers_[rank];
  const auto require = [&](bool condition) { RequireWellFormed(condition, rank); };
  const auto offered = [&]() -> Outgoing& {
    const auto found = peer.sends.find(record.id);
    require(found != peer.sends.end() && record.id < peer.first_unsent);
    return found->second;
  };
  switch (record.kind) {
    case Kind::kEager:
    case Kind::kOffer: {
      const plait_key key{rank, record.channel, record.tag};
      Receive* const waiting = matcher_.TakeReceive(key);
      if (waiting == nullptr) return matcher_.AddMessage(key, record, payload);
      const plait_task* const receive = std::exchange(waiting->task, nullptr);
      try {
        return Match(*receive, rank, record, payload);
      } catch (const std::bad_alloc& error) {
        CompleteWithFailure(*receive, PLAIT_ERROR_LIMIT, -1, error.what());
        throw;
      }
    }
    case Kind::kAccept: {
      Outgoing& send = offered();
      require(!std::exchange(send.is_accepted, true) && record.bytes <= BytesOf(*send.task));
      if (record.bytes <= kMaxPayloadBytes) {
        return peer.replies.push_back(
            {{.kind = Kind::kData, .id = record.id, .bytes = record.bytes}, send.task});
      }
      send.buffer = pairs_.Wrap(send.task->input, record.bytes);
      Write(peer, [&] { send.buffer->send(rank, kBulkSlot); });
      return peer.replies.push_back({{Kind::kSent}, nullptr});
    }
    case Kind::kData: {
      require(!peer.accepted.empty() && !peer.accepted.front().buffer);
      const Incoming& receive = peer.accepted.front();
      require(payload.size() == std::min(receive.offer.bytes, BytesOf(*receive.task)));
      std::ranges::copy(payload, static_cast<std::byte*>(receive.task->output));
      CompleteReceive(*receive.task, rank, receive.offer.bytes);
      return peer.accepted.pop_front();
    }
    case Kind::kSent: {
      require(!peer.accepted.empty() && peer.accepted.front().buffer);
      Record received = peer.accepted.front().offer;
      received.kind = Kind::kReceived;
      peer.replies.push_back({received, peer.accepted.front().task});
      return peer.accepted.pop_front();
    }
    case Kind::kReceived: {
      require(offered().buffer != nullptr);
      const plait_task* const task = offered().task;
      peer.sends.erase(record.id);
      return host->complete(task, nullptr);
    }
  }
  require(false);
}

// If it throws, it has not taken the task.
void PointToPoint::Match(const plait_task& task, int rank, const Record& message,
                         std::span<const std::byte> payload) {
  Peer& peer = *peers_[rank];
  const uint64_t fits = std::min(message.bytes, BytesOf(task));
  if (message.kind == Kind::kEager) {
    std::ranges::copy(payload.first(fits), static_cast<std::byte*>(task.output));
    peer.eager_received += EagerCost(message);
    return CompleteReceive(task, rank, message.bytes);
  }
  peer.replies.push_back({{.kind = Kind::kAccept, .id = message.id, .bytes = fits}, nullptr});
  const bool is_bulk = fits > kMaxPayloadBytes;
  peer.accepted.push_back({&task, message, is_bulk ? pairs_.Wrap(task.output, fits) : nullptr});
  if (is_bulk) Write(peer, [&] { peer.accepted.back().buffer->recv(rank, kBulkSlot); });
}

// Takes nothing from the queues, since the frame may fail to go.
std::span<const std::byte> PointToPoint::FillFrame(Peer& peer) {
  const std::span<std::byte> body = peer.stream->NextBody();
  std::span<std::byte> room = body;
  for (const auto& [record, task] : peer.replies) {
    if (!PutRecord(room, record, record.kind == Kind::kData ? task->input : nullptr)) break;
  }
  uint64_t undelivered = peer.eager_sent - peer.eager_delivered;
  for (auto each = peer.sends.lower_bound(peer.first_unsent); each != peer.sends.end(); ++each) {
    const plait_task& task = *each->second.task;
    Record message{Kind::kOffer, task.channel, task.tag, 0, each->first, BytesOf(task)};
    if (message.bytes <= kMaxPayloadBytes && undelivered < kMaxUndeliveredBytes) {
      message.kind = Kind::kEager;
      undelivered += EagerCost(message);
    }
    if (!PutRecord(room, message, task.input)) break;
  }
  return body.first(body.size() - room.size());
}

void PointToPoint::OnWritten(Peer& peer, int rank, const Record& record) {
  if (record.kind == Kind::kEager || record.kind == Kind::kOffer) {
    peer.first_unsent = record.id + 1;
  } else {
    const plait_task* const task = peer.replies.front().task;
    peer.replies.pop_front();
    if (record.kind == Kind::kReceived) CompleteReceive(*task, rank, record.bytes);
  }
  if (record.kind == Kind::kEager) peer.eager_sent += EagerCost(record);
  if (record.kind == Kind::kEager || record.kind == Kind::kData) {
    host->complete(peer.sends.extract(record.id).mapped().task, nullptr);
  }
}

// It does not throw, since Post must not once it has taken its task.
void PointToPoint::SendUnsent(int rank) {
  Peer& peer = *peers_[rank];
  while (peer.writable && peer.has_unsent() && peer.stream->can_send()) {
    const std::span<const std::byte> body = FillFrame(peer);
    Write(peer, [&] { peer.stream->Send(body.size(), peer.eager_received); });
    if (!peer.writable) return;
    ForEachRecord(body, [&](const Record& record, std::span<const std::byte> /*payload*/) {
      OnWritten(peer, rank, record);
    });
  }
  if (!peer.writable || !peer.stream->owes_credit()) return;
  Write(peer, [&] { peer.stream->Send(0, peer.eager_received); });
}

void PointToPoint::Cancel(const plait_task& task) {
  if (task.kind == PLAIT_SEND) {
    Peer& peer = *peers_[task.peer];
    if (IdOf(task) < peer.first_unsent || peer.sends.erase(IdOf(task)) == 0) return;
  } else {
    Receive& receive = *static_cast<Receive*>(task.scratch);
    if (receive.task == nullptr) return;
    matcher_.RemoveReceive(receive);
  }
  CompleteWithFailure(task, PLAIT_ERROR_ABORTED, task.peer, "cancelled");
}

// Whole messages that have arrived from the peer can still be received.
void PointToPoint::Disconnect(int rank, plait_status status, const std::string& why) {
  Peer& peer = *peers_[rank];
  peer.status = status;
  peer.why = why;
  peer.writable = false;
  pairs_.Close(rank);
  peer.stream.reset();
  const auto fail = [&](const plait_task* task) {
    CompleteWithFailure(*task, status, rank, peer.why.c_str());
  };
  for (const auto& [record, task] : std::exchange(peer.replies, {})) {
    if (record.kind == Kind::kReceived) CompleteReceive(*task, rank, record.bytes);
  }
  for (const auto& [id, send] : std::exchange(peer.sends, {})) fail(send.task);
  for (const Incoming& receive : std::exchange(peer.accepted, {})) fail(receive.task);
  matcher_.TakeReceives(rank, [&](const Receive& receive) { fail(receive.task); });
  matcher_.DropMessages([&](const Matcher::Message& message) {
    return message.source() == rank && message.header.kind == Kind::kOffer;
  });
}

void PointToPoint::FailPeer(int peer, plait_status status, const std::string& why) {
  if (!peers_[peer]) {
    peers_[peer] = std::make_unique<Peer>();
    opened_.push_back(peer);
  }
  Disconnect(peer, status, why);
  matcher_.DropMessages([&](const Matcher::Message& message) { return message.source() == peer; });
}

void PointToPoint::FailAll(plait_status status, const std::string& why) {
  for (const int rank : opened_) Disconnect(rank, status, why);
  matcher_.TakeReceives(PLAIT_ANY_SOURCE, [&](const Receive& receive) {
    CompleteWithFailure(*receive.task, status, -1, why.c_str());
  });
  matcher_.DropMessages([](const Matcher::Message& /*message*/) { return true; });
}

void PointToPoint::Flush() {
  for (const auto step : {&Stream::AskForEcho, &Stream::AwaitEcho}) {
    for (const int rank : opened_) {
      Write(*peers_[rank], [&] { std::invoke(step, peers_[rank]->stream); });
    }
  }
}

}  // namespace plait::gloo_plugin
