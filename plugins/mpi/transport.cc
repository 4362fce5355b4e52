#include "plugins/mpi/transport.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <random>
#include <set>
#include <string_view>

#include "plait/error.hpp"
#include "plugins/mpi/runtime.h"
#include "plugins/mpi/setup.h"

namespace plait::mpi {
namespace {

// A receiver keeps at most this many unexpected eager messages from one peer.
constexpr uint64_t kMaxUnexpected = 64;
constexpr uint64_t kEagerBytes = 16 << 10;
// Of a larger message, it grants one window at first, and then a piece for each that it takes.
constexpr uint64_t kPieceBytes = 128 << 10;
constexpr uint64_t kWindowBytes = 4 * kPieceBytes;

uint64_t KeyOf(const plait_task* task) { return uint64_t{task->channel} << 32 | task->tag; }
uint64_t BytesOf(const plait_task* task) { return task->count * task->element_bytes; }

// A task's place in the order of posting.
uint64_t& OrderOf(const plait_task* task) { return *static_cast<uint64_t*>(task->scratch); }

// The oldest entry with this key and source, or the end.
template <typename Map>
auto FindOldest(Map& unmatched, uint64_t key, int source) {
  const auto found = unmatched.lower_bound({key, source, 0});
  const bool same = found != unmatched.end() && std::get<0>(found->first) == key &&
                    std::get<1>(found->first) == source;
  return same ? found : unmatched.end();
}

// Either may be the end.
template <typename Map, typename Iterator>
Iterator Older(const Map& unmatched, Iterator a, Iterator b) {
  if (a == unmatched.end() || b == unmatched.end()) return a == unmatched.end() ? b : a;
  return std::get<2>(a->first) < std::get<2>(b->first) ? a : b;
}

// Drops what does not fit.
void StorePayload(const plait_task* receive, uint64_t offset, const Packet& packet) {
  if (offset >= BytesOf(receive)) return;
  std::memcpy(static_cast<std::byte*>(receive->output) + offset, packet.payload(),
              std::min<uint64_t>(packet.payload_size(), BytesOf(receive) - offset));
}

}  // namespace

Transport::Transport(const plait_host& host, const plait_setup& setup)
    : host_(host), rank_(setup.rank), peers_(setup.size) {}

void Transport::Connect(const plait_setup& setup) {
  const std::string_view private_job = setup.option_text(&setup, "private_job");
  if (private_job != "auto" && private_job != "on") {
    throw Error(PLAIT_ERROR_INVALID, "private_job must be auto or on");
  }
  // A lone rank never sends, and must stay free to join a job later.
  if (setup.size == 1) return;
  std::random_device random;
  group_ = Allgather(setup, std::uniform_int_distribution<int64_t>(1)(random))[0];
  const Runtime runtime = AwaitRuntime(setup, group_, private_job == "on");
  engine_ = runtime.engine;
  engine_->Open(group_);  // Before the allgather, after which the peers may send.
  const std::vector<Identity> identities = Allgather(setup, runtime.identity);
  std::set<int> seen;
  for (int peer = 0; peer < setup.size; ++peer) {
    if (identities[peer].job != runtime.identity.job ||
        !seen.insert(identities[peer].rank).second) {
      throw Error(PLAIT_ERROR_UNAVAILABLE, "the ranks are in different MPI jobs");
    }
    peers_[peer].mpi_rank = identities[peer].rank;
  }
}

void Transport::Post(const plait_task* task) noexcept {
  OrderOf(task) = next_unmatched_++;
  try {
    pending_.insert(task);
    if (aborted_ || !engine_) return;  // Progress fails it.
    task->kind == PLAIT_SEND ? StartSend(task) : StartReceive(task);
  } catch (const Error& error) {
    Fail(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    Fail(PLAIT_ERROR_LIMIT, "out of memory");
    if (!pending_.contains(task)) host_.complete(task, &failure_);
  }
}

bool Transport::Progress() noexcept {
  if (aborted_) Fail(PLAIT_ERROR_ABORTED, "the group was aborted");
  try {
    if (engine_) return Exchange();
  } catch (const Error& error) {
    Fail(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    Fail(PLAIT_ERROR_LIMIT, "out of memory");
  }
  if (failure_.status == PLAIT_OK || pending_.empty()) return false;
  for (const plait_task* task : pending_) host_.complete(task, &failure_);
  pending_.clear();
  return true;
}

void Transport::StartSend(const plait_task* task) {
  Peer& peer = peers_[task->peer];
  const uint64_t bytes = BytesOf(task);
  const bool eager =
      bytes <= kEagerBytes && peer.eager_sent - peer.eager_confirmed < kMaxUnexpected;
  peer.eager_sent += eager;
  const Header header{.key = KeyOf(task),
                      .message = next_message_++,
                      .bytes = bytes,
                      .kind = eager ? Header::Kind::kEager : Header::Kind::kOffer};
  sends_.emplace(header.message, P2pOp{task, bytes});
  Send(task->peer, header, task->input, eager ? bytes : 0, eager);
}

void Transport::StartReceive(const plait_task* task) {
  const uint64_t key = KeyOf(task);
  auto oldest = FindOldest(unmatched_messages_, key, task->peer);
  if (task->peer == PLAIT_ANY_SOURCE) {
    for (auto each = unmatched_messages_.lower_bound({key, 0, 0});
         each != unmatched_messages_.end() && std::get<0>(each->first) == key;
         each = unmatched_messages_.lower_bound({key, std::get<1>(each->first) + 1, 0})) {
      oldest = Older(unmatched_messages_, oldest, each);
    }
  }
  if (oldest != unmatched_messages_.end()) {
    return Match(task, unmatched_messages_.extract(oldest).mapped());
  }
  unmatched_receives_.emplace(Position(key, task->peer, OrderOf(task)), task);
}

void Transport::Cancel(const plait_task* task) noexcept {
  if (unmatched_receives_.erase({KeyOf(task), task->peer, OrderOf(task)}) == 0) return;
  const plait_outcome outcome{sizeof(plait_outcome), PLAIT_ERROR_ABORTED, task->peer};
  pending_.erase(task);
  host_.complete(task, &outcome);
}

bool Transport::Exchange() {
  Events events = engine_->Poll(group_);
  // Not sooner: what MPI has yet to send would be lost if this rank then left.
  for (const uint64_t message : events.sent) {
    const P2pOp send = sends_.extract(message).mapped();
    Finish(send.task, send.task->peer, send.bytes);
  }
  for (Packet& packet : events.arrived) Handle(std::move(packet));
  for (const int mpi_rank : events.broken) {
    const auto peer = std::ranges::find(peers_, mpi_rank, &Peer::mpi_rank);
    if (peer == peers_.end()) continue;
    Fail(PLAIT_ERROR_PEER_LOST, "an MPI send or receive failed", peer - peers_.begin());
  }
  return !events.sent.empty() || !events.arrived.empty() || !engine_;
}

void Transport::Handle(Packet packet) {
  const Header header = packet.header();
  peers_[header.source].eager_confirmed = header.eager_received;
  if (header.kind == Header::Kind::kGrant) return SendPieces(header);
  if (header.kind == Header::Kind::kPiece) return TakePiece(packet);
  const auto oldest =
      Older(unmatched_receives_, FindOldest(unmatched_receives_, header.key, header.source),
            FindOldest(unmatched_receives_, header.key, PLAIT_ANY_SOURCE));
  if (oldest != unmatched_receives_.end()) {
    return Match(unmatched_receives_.extract(oldest).mapped(), packet);
  }
  unmatched_messages_.emplace(Position(header.key, header.source, next_unmatched_++),
                              std::move(packet));
}

void Transport::Match(const plait_task* task, const Packet& packet) {
  const Header& header = packet.header();
  if (header.kind == Header::Kind::kOffer) {
    receives_.emplace(std::pair(header.source, header.message), P2pOp{task, header.bytes});
    return Grant(header, kWindowBytes);
  }
  ++peers_[header.source].eager_received;
  StorePayload(task, 0, packet);
  Finish(task, header.source, header.bytes);
}

void Transport::Grant(const Header& from, uint64_t bytes) {
  const Header grant{.message = from.message, .bytes = bytes, .kind = Header::Kind::kGrant};
  Send(from.source, grant, nullptr, 0, false);
}

// Even an empty message gets a piece, so that no receive ends with its grant still unsent.
void Transport::SendPieces(const Header& grant) {
  P2pOp& send = sends_.find(grant.message)->second;
  do {
    const uint64_t bytes = std::min(kPieceBytes, send.bytes - send.moved);
    const std::byte* data = static_cast<const std::byte*>(send.task->input) + send.moved;
    send.moved += bytes;
    Send(grant.source, {.message = grant.message, .kind = Header::Kind::kPiece}, data, bytes,
         send.moved == send.bytes);
  } while (send.moved < std::min(grant.bytes, send.bytes));
}

void Transport::TakePiece(const Packet& packet) {
  const Header& header = packet.header();
  const auto entry = receives_.find({header.source, header.message});
  P2pOp& receive = entry->second;
  const uint64_t offset = std::exchange(receive.moved, receive.moved + packet.payload_size());
  if (offset + kWindowBytes < receive.bytes) Grant(header, receive.moved + kWindowBytes);
  StorePayload(receive.task, offset, packet);
  if (receive.moved < receive.bytes) return;
  Finish(receive.task, header.source, receive.bytes);
  receives_.erase(entry);
}

void Transport::Send(int peer, const Header& header, const void* data, uint64_t bytes,
                     bool ends_message) {
  Packet packet(sizeof(Header) + bytes);
  packet.header() = header;
  packet.header().group = group_;
  packet.header().source = rank_;
  packet.header().eager_received = peers_[peer].eager_received;
  if (bytes > 0) std::memcpy(packet.payload(), data, bytes);
  engine_->Send(peers_[peer].mpi_rank, std::move(packet), ends_message);
}

void Transport::Finish(const plait_task* task, int peer, uint64_t bytes) {
  const plait_outcome outcome{.struct_size = sizeof(plait_outcome), .peer = peer, .bytes = bytes};
  pending_.erase(task);
  host_.complete(task, &outcome);
}

// Any failure ends the whole group.
void Transport::Fail(plait_status status, const char* message, int peer) noexcept {
  std::snprintf(failure_text_, sizeof(failure_text_), "%s", message);
  failure_ = {sizeof(plait_outcome), status, peer, 0, 0, failure_text_};
  Disconnect();
}

void Transport::Disconnect() noexcept {
  if (engine_) std::exchange(engine_, nullptr)->Close(group_);
}

}  // namespace plait::mpi
