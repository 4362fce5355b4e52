#include "plugins/gloo/transfers.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "plugins/boundary/host.h"
#include "plugins/boundary/threads.h"

namespace plait::gloo_plugin {
namespace {

using namespace plait::plugin;

// Bounds what a peer holds of this rank's early messages. The rest are offered.
constexpr uint64_t kMostUndeliveredBytes = 4 << 20;

// With the matcher's entries for it.
uint64_t EagerCost(const Record& message) { return message.bytes + 256; }

uint64_t& IdOf(const plait_task& send) { return *static_cast<uint64_t*>(send.scratch); }

void RequireWellFormed(bool condition, int rank) {
  if (condition) return;
  throw Error(PLAIT_ERROR_SYSTEM, "rank " + std::to_string(rank) + " sent a malformed frame");
}

}  // namespace

Transfers::Transfers(Pairs& pairs, News& news)
    : pairs_(pairs), news_(news), peers_(pairs.context().size) {
  used_.reserve(peers_.size());
}

template <typename Call>
void Transfers::Write(Peer& peer, Call call) {
  if (!peer.writable) return;
  const plugin::WithoutSigpipe without_sigpipe;
  try {
    call();
  } catch (const std::exception&) {
    peer.writable = false;
    news_.Tell();
  }
}

Transfers::Peer& Transfers::Use(int rank) {
  if (peers_[rank]) return *peers_[rank];
  auto fresh = std::make_unique<Peer>();
  fresh->stream = std::make_unique<Stream>(pairs_, rank, news_);
  Peer& peer = *(peers_[rank] = std::move(fresh));
  used_.push_back(rank);
  try {
    const plugin::WithoutSigpipe without_sigpipe;
    peer.stream->Open();
  } catch (const Error&) {
    used_.pop_back();
    peers_[rank].reset();
    throw;
  } catch (const std::exception& error) {
    Lose(rank, PLAIT_ERROR_PEER_LOST, error.what());
  }
  return peer;
}

bool Transfers::UsePeersOf(const plait_task& task) {
  try {
    if (task.peer == PLAIT_ANY_SOURCE) {
      for (int rank = 0; used_.size() + 1 < peers_.size(); ++rank) {
        if (rank != pairs_.context().rank) Use(rank);
      }
      return true;
    }
    const Peer& peer = Use(task.peer);
    if (peer.status == PLAIT_OK) return true;
    CompleteWithFailure(task, peer.status, task.peer, peer.why.c_str());
  } catch (const Error& limit) {
    CompleteWithFailure(task, limit.status(), -1, limit.what());
  }
  return false;
}

void Transfers::Post(const plait_task& task) {
  if (task.kind == PLAIT_SEND) {
    if (!UsePeersOf(task)) return;
    IdOf(task) = next_id_++;
    std::map<uint64_t, Outgoing>& sends = peers_[task.peer]->sends;
    sends.emplace_hint(sends.end(), IdOf(task), Outgoing{&task});
    SendUnsent(task.peer);
  } else if (const std::optional<Matcher::Early> early = matcher_.TakeEarly(task)) {
    Match(task, early->source, early->record, early->payload);
    SendUnsent(early->source);
  } else if (UsePeersOf(task)) {
    matcher_.AddReceive(task);
  }
}

void Transfers::Progress() {
  std::optional<plugin::WithoutSigpipe> without_sigpipe;
  for (const int rank : used_) {
    Stream* const stream = peers_[rank]->stream.get();
    if (stream == nullptr || (stream->Front() == nullptr && stream->failure() == nullptr)) continue;
    if (!without_sigpipe) without_sigpipe.emplace();
    Read(rank);
  }
}

void Transfers::Read(int rank) {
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
      // The answer comes first, since the peer is waiting for it.
      SendUnsent(rank);
      peer.stream->Pop();
    }
  } catch (const Error& error) {
    return Lose(rank, error.status(), error.what());
  }
  if (const char* failure = peer.stream->failure();
      failure != nullptr && peer.stream->Front() == nullptr) {
    return Lose(rank, PLAIT_ERROR_PEER_LOST, failure);
  }
  SendUnsent(rank);
}

void Transfers::OnRecord(int rank, const Record& record, std::span<const std::byte> payload) {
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
      const plait_task* const receive = matcher_.TakeReceive(rank, record);
      if (receive == nullptr) {
        return matcher_.AddEarly({rank, record, {payload.begin(), payload.end()}});
      }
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
      if (record.bytes <= kMostPayloadBytes) {
        return peer.answers.push_back(
            {{.kind = Kind::kData, .id = record.id, .bytes = record.bytes}, send.task});
      }
      send.buffer = pairs_.Wrap(send.task->input, record.bytes);
      Write(peer, [&] { send.buffer->send(rank, kBulkSlot); });
      return peer.answers.push_back({{Kind::kSent}, nullptr});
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
      Record taken = peer.accepted.front().offer;
      taken.kind = Kind::kTaken;
      peer.answers.push_back({taken, peer.accepted.front().task});
      return peer.accepted.pop_front();
    }
    case Kind::kTaken: {
      require(offered().buffer != nullptr);
      const plait_task* const task = offered().task;
      peer.sends.erase(record.id);
      return host->complete(task, nullptr);
    }
  }
  require(false);
}

// If it throws, it has not taken the task.
void Transfers::Match(const plait_task& task, int rank, const Record& message,
                      std::span<const std::byte> payload) {
  Peer& peer = *peers_[rank];
  const uint64_t fits = std::min(message.bytes, BytesOf(task));
  if (message.kind == Kind::kEager) {
    std::ranges::copy(payload.first(fits), static_cast<std::byte*>(task.output));
    peer.eager_received += EagerCost(message);
    return CompleteReceive(task, rank, message.bytes);
  }
  peer.answers.push_back({{.kind = Kind::kAccept, .id = message.id, .bytes = fits}, nullptr});
  const bool is_bulk = fits > kMostPayloadBytes;
  peer.accepted.push_back({&task, message, is_bulk ? pairs_.Wrap(task.output, fits) : nullptr});
  if (is_bulk) Write(peer, [&] { peer.accepted.back().buffer->recv(rank, kBulkSlot); });
}

// Takes nothing from the queues, since the frame may fail to go.
std::span<const std::byte> Transfers::FillFrame(Peer& peer) {
  const std::span<std::byte> body = peer.stream->NextBody();
  std::span<std::byte> room = body;
  for (const auto& [record, task] : peer.answers) {
    if (!PutRecord(room, record, record.kind == Kind::kData ? task->input : nullptr)) break;
  }
  uint64_t undelivered = peer.eager_sent - peer.eager_delivered;
  for (auto each = peer.sends.lower_bound(peer.first_unsent); each != peer.sends.end(); ++each) {
    const plait_task& task = *each->second.task;
    Record message{Kind::kOffer, task.channel, task.tag, 0, each->first, BytesOf(task)};
    if (message.bytes <= kMostPayloadBytes && undelivered < kMostUndeliveredBytes) {
      message.kind = Kind::kEager;
      undelivered += EagerCost(message);
    }
    if (!PutRecord(room, message, task.input)) break;
  }
  return body.first(body.size() - room.size());
}

void Transfers::OnWritten(Peer& peer, int rank, const Record& record) {
  if (record.kind == Kind::kEager || record.kind == Kind::kOffer) {
    peer.first_unsent = record.id + 1;
  } else {
    const plait_task* const task = peer.answers.front().task;
    peer.answers.pop_front();
    if (record.kind == Kind::kTaken) CompleteReceive(*task, rank, record.bytes);
  }
  if (record.kind == Kind::kEager) peer.eager_sent += EagerCost(record);
  if (record.kind == Kind::kEager || record.kind == Kind::kData) {
    host->complete(peer.sends.extract(record.id).mapped().task, nullptr);
  }
}

// It does not throw, since Post must not once it has taken its task.
void Transfers::SendUnsent(int rank) {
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

void Transfers::Cancel(const plait_task& task) {
  const bool removed = task.kind == PLAIT_RECV
                           ? matcher_.RemoveReceive(task)
                           : IdOf(task) >= peers_[task.peer]->first_unsent &&
                                 peers_[task.peer]->sends.erase(IdOf(task)) != 0;
  if (removed) CompleteWithFailure(task, PLAIT_ERROR_ABORTED, task.peer, "cancelled");
}

// Whole messages that have arrived from the peer can still be received.
void Transfers::Lose(int rank, plait_status status, const std::string& why) {
  Peer& peer = *peers_[rank];
  peer.status = status;
  peer.why = why;
  peer.writable = false;
  pairs_.Close(rank);
  peer.stream.reset();
  const auto fail = [&](const plait_task* task) {
    CompleteWithFailure(*task, status, rank, peer.why.c_str());
  };
  for (const auto& [record, task] : std::exchange(peer.answers, {})) {
    if (record.kind == Kind::kTaken) CompleteReceive(*task, rank, record.bytes);
  }
  for (const auto& [id, send] : std::exchange(peer.sends, {})) fail(send.task);
  for (const Incoming& receive : std::exchange(peer.accepted, {})) fail(receive.task);
  for (const plait_task* task : matcher_.TakeReceivesFrom(rank)) fail(task);
  matcher_.DropEarly(rank, true);
}

void Transfers::FailPeer(int peer, plait_status status, const std::string& why) {
  if (!peers_[peer]) {
    peers_[peer] = std::make_unique<Peer>();
    used_.push_back(peer);
  }
  Lose(peer, status, why);
  matcher_.DropEarly(peer, false);
}

void Transfers::FailAll(plait_status status, const std::string& why) {
  for (const int rank : used_) Lose(rank, status, why);
  for (const plait_task* task : matcher_.TakeReceivesFrom(PLAIT_ANY_SOURCE)) {
    CompleteWithFailure(*task, status, -1, why.c_str());
  }
  matcher_ = {};
}

void Transfers::Flush() {
  for (const auto step : {&Stream::AskForEcho, &Stream::AwaitEcho}) {
    for (const int rank : used_) {
      Write(*peers_[rank], [&] { std::invoke(step, peers_[rank]->stream); });
    }
  }
}

}  // namespace plait::gloo_plugin
