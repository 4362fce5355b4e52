// The mpi backend: sends and receives over Open MPI. The core builds the collectives.
#include "plait/plugin.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <set>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "plugins/boundary/matcher.h"
#include "plugins/boundary/table.h"
#include "plugins/mpi/engine.h"
#include "plugins/mpi/process_state.h"
#include "plugins/mpi/runtime.h"

namespace plait::mpi {
namespace {

using namespace plait::plugin;

// A receiver keeps at most this many unexpected eager messages from one peer.
constexpr uint64_t kMaxUnexpected = 64;
constexpr uint64_t kEagerBytes = 16 << 10;
// Of a larger message, it grants one window at first, and then a piece for each that it takes.
constexpr uint64_t kPieceBytes = 128 << 10;
constexpr uint64_t kWindowBytes = 4 * kPieceBytes;

// Drops what does not fit.
void StorePayload(const plait_task& receive, uint64_t offset, const Packet& packet) {
  if (offset >= BytesOf(receive)) return;
  std::memcpy(static_cast<std::byte*>(receive.output) + offset, packet.payload(),
              std::min<uint64_t>(packet.payload_size(), BytesOf(receive) - offset));
}

// One group's sends and receives: matching, credit and copying.
class Transport {
 public:
  // It delegates, so that the destructor runs if this throws.
  explicit Transport(const plait_setup& setup) : Transport(setup.rank, setup.size) {
    const std::string_view private_job = setup.option_text(&setup, "private_job");
    if (private_job != "auto" && private_job != "on") {
      throw Error(PLAIT_ERROR_INVALID, "private_job must be auto or on");
    }
    // A lone rank never sends, and must stay free to join a job later.
    if (setup.size == 1) return;
    std::random_device random;
    group_ = AllgatherStructs(setup, std::uniform_int_distribution<int64_t>(1)(random))[0];
    const Runtime runtime = AwaitRuntime(setup, group_, private_job == "on");
    engine_ = runtime.engine;
    engine_->Open(group_);  // Before the allgather, after which the peers may send.
    const std::vector<Identity> identities = AllgatherStructs(setup, runtime.identity);
    std::set<int> seen;
    for (int peer = 0; peer < setup.size; ++peer) {
      if (identities[peer].job != runtime.identity.job ||
          !seen.insert(identities[peer].rank).second) {
        throw Error(PLAIT_ERROR_UNAVAILABLE, "the ranks are in different MPI jobs");
      }
      peers_[peer].mpi_rank = identities[peer].rank;
    }
  }
  ~Transport() { Disconnect(); }

  void Post(const plait_task& task) {
    Receive& receive = *new (task.scratch) Receive{};
    try {
      pending_.insert(&task);
      if (aborted_ || !engine_) return;  // Progress fails it.
      task.kind == PLAIT_SEND ? StartSend(task) : StartReceive(task, receive);
    } catch (const std::exception& error) {
      FailAll(StatusOf(error), ReasonOf(error));
      if (!pending_.contains(&task)) host->complete(&task, &failure_);
    }
  }

  bool Progress() {
    if (aborted_) FailAll(PLAIT_ERROR_ABORTED, "the group was aborted");
    if (engine_) return Exchange();
    if (failure_.status == PLAIT_OK || pending_.empty()) return false;
    for (const plait_task* task : pending_) host->complete(task, &failure_);
    pending_.clear();
    return true;
  }

  void Cancel(const plait_task& task) {
    Receive& receive = *static_cast<Receive*>(task.scratch);
    if (receive.task == nullptr) return;
    matcher_.RemoveReceive(receive);
    pending_.erase(&task);
    CompleteWithFailure(task, PLAIT_ERROR_ABORTED, task.peer, nullptr);
  }

  void Abort() { aborted_ = true; }

  // Any failure ends the whole group. Progress completes the tasks.
  void FailAll(plait_status status, const char* message, int peer = -1) {
    std::snprintf(failure_text_, sizeof(failure_text_), "%s", message);
    failure_ = {sizeof(plait_outcome), status, peer, 0, 0, failure_text_};
    Disconnect();
  }

 private:
  struct Peer {
    int mpi_rank = -1;
    uint64_t eager_sent = 0, eager_confirmed = 0, eager_received = 0;
  };
  // In every task's scratch space. `task` is null unless it is a receive that waits for a message.
  struct Receive : plait_posted {
    const plait_task* task;
  };
  struct P2pOp {
    const plait_task* task;
    uint64_t bytes;
    uint64_t moved = 0;
  };

  Transport(int rank, int size) : rank_(rank), peers_(size) {}

  void StartSend(const plait_task& task) {
    Peer& peer = peers_[task.peer];
    const uint64_t bytes = BytesOf(task);
    const bool eager =
        bytes <= kEagerBytes && peer.eager_sent - peer.eager_confirmed < kMaxUnexpected;
    peer.eager_sent += eager;
    const Header header{.tag = task.tag,
                        .channel = task.channel,
                        .message = next_message_++,
                        .bytes = bytes,
                        .kind = eager ? Header::Kind::kEager : Header::Kind::kOffer};
    sends_.emplace(header.message, P2pOp{&task, bytes});
    Send(task.peer, header, task.input, eager ? bytes : 0, eager);
  }

  void StartReceive(const plait_task& task, Receive& receive) {
    if (auto* found = matcher_.FindMessage(KeyOf(task))) {
      return Match(task, matcher_.RemoveMessage(*found)->header);
    }
    receive.task = &task;
    matcher_.AddReceive(receive, KeyOf(task));
  }

  bool Exchange() {
    Events events = engine_->Poll(group_);
    // Not sooner: what MPI has yet to send would be lost if this rank then left.
    for (const uint64_t message : events.sent) {
      const P2pOp send = sends_.extract(message).mapped();
      Finish(*send.task, send.task->peer, send.bytes);
    }
    for (Packet& packet : events.arrived) Handle(std::move(packet));
    for (const int mpi_rank : events.broken) {
      const auto peer = std::ranges::find(peers_, mpi_rank, &Peer::mpi_rank);
      if (peer == peers_.end()) continue;
      FailAll(PLAIT_ERROR_PEER_LOST, "an MPI send or receive failed", peer - peers_.begin());
    }
    return !events.sent.empty() || !events.arrived.empty() || !engine_;
  }

  void Handle(Packet packet) {
    const Header header = packet.header();
    peers_[header.source].eager_confirmed = header.eager_received;
    if (header.kind == Header::Kind::kGrant) return SendPieces(header);
    if (header.kind == Header::Kind::kPiece) return TakePiece(packet);
    const plait_key key{header.source, header.channel, header.tag};
    Receive* const receive = matcher_.TakeReceive(key);
    if (receive == nullptr) return matcher_.AddMessage(key, std::move(packet), {});
    Match(*std::exchange(receive->task, nullptr), packet);
  }

  void Match(const plait_task& task, const Packet& packet) {
    const Header& header = packet.header();
    if (header.kind == Header::Kind::kOffer) {
      receives_.emplace(std::pair(header.source, header.message), P2pOp{&task, header.bytes});
      return Grant(header, kWindowBytes);
    }
    ++peers_[header.source].eager_received;
    StorePayload(task, 0, packet);
    Finish(task, header.source, header.bytes);
  }

  void Grant(const Header& from, uint64_t bytes) {
    const Header grant{.message = from.message, .bytes = bytes, .kind = Header::Kind::kGrant};
    Send(from.source, grant, nullptr, 0, false);
  }

  // Even an empty message gets a piece, so that no receive ends with its grant still unsent.
  void SendPieces(const Header& grant) {
    P2pOp& send = sends_.find(grant.message)->second;
    do {
      const uint64_t bytes = std::min(kPieceBytes, send.bytes - send.moved);
      const std::byte* data = static_cast<const std::byte*>(send.task->input) + send.moved;
      send.moved += bytes;
      Send(grant.source, {.message = grant.message, .kind = Header::Kind::kPiece}, data, bytes,
           send.moved == send.bytes);
    } while (send.moved < std::min(grant.bytes, send.bytes));
  }

  void TakePiece(const Packet& packet) {
    const Header& header = packet.header();
    const auto entry = receives_.find({header.source, header.message});
    P2pOp& receive = entry->second;
    const uint64_t offset = std::exchange(receive.moved, receive.moved + packet.payload_size());
    if (offset + kWindowBytes < receive.bytes) Grant(header, receive.moved + kWindowBytes);
    StorePayload(*receive.task, offset, packet);
    if (receive.moved < receive.bytes) return;
    Finish(*receive.task, header.source, receive.bytes);
    receives_.erase(entry);
  }

  void Send(int peer, const Header& header, const void* data, uint64_t bytes, bool ends_message) {
    Packet packet(sizeof(Header) + bytes);
    packet.header() = header;
    packet.header().group = group_;
    packet.header().source = rank_;
    packet.header().eager_received = peers_[peer].eager_received;
    if (bytes > 0) std::memcpy(packet.payload(), data, bytes);
    engine_->Send(peers_[peer].mpi_rank, std::move(packet), ends_message);
  }

  void Finish(const plait_task& task, int peer, uint64_t bytes) {
    pending_.erase(&task);
    CompleteReceive(task, peer, bytes);
  }

  void Disconnect() {
    if (engine_) std::exchange(engine_, nullptr)->Close(group_);
  }

  const int rank_;
  std::vector<Peer> peers_;
  Engine* engine_ = nullptr;  // Null in a group of one, and after a failure.
  uint64_t group_ = 0;
  uint64_t next_message_ = 0;
  std::atomic<bool> aborted_ = false;
  plait_outcome failure_{sizeof(plait_outcome)};
  char failure_text_[128] = "";

  std::unordered_set<const plait_task*> pending_;
  Matcher<Receive, Packet> matcher_;
  std::unordered_map<uint64_t, P2pOp> sends_;           // By message.
  std::map<std::pair<int, uint64_t>, P2pOp> receives_;  // By source and message.
};

constexpr plait_option kPrivateJobOption = {
    .struct_size = sizeof(plait_option),
    .type = PLAIT_OPTION_TEXT,
    .name = "private_job",
    .default_value = "auto",
    .help = "Start a private mpirun: auto, if none started the ranks; on, for their children too",
};
constexpr const plait_option* kOptions[] = {&kPrivateJobOption, nullptr};

constexpr plait_plugin kPlugin = Table<Transport>::Fill({
    .name = "mpi",
    .version = "0.1.0",
    .wire_version = 1,
    .capabilities = PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ANY_SOURCE,
    .options = kOptions,
});

}  // namespace
}  // namespace plait::mpi

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  plait::plugin::host = host;
  plait::mpi::RestoreHandlersAfterLoad();
  return &plait::mpi::kPlugin;
}
