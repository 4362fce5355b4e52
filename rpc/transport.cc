#include "rpc/transport.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <utility>

namespace plait::rpc::detail {
namespace {

constexpr uint32_t kEnvelopeTag = 0;
constexpr uint32_t kWakeupTag = UINT32_MAX;
constexpr uint32_t kBlobTags = uint32_t{1} << 31;
// One stays posted while the other is being read.
constexpr int kListeners = 2;
constexpr int kMaxWakeupAttempts = 4;
// How late a wake-up can be while there is no memory to post it.
constexpr uint64_t kMaxWaitMs = 5000;

Op P2pOp(plait_kind kind, void* data, uint64_t bytes, int32_t peer, uint32_t tag) {
  Op op = Op(kind).Peer(peer).Tag(tag);
  op.timeout_ms = PLAIT_NO_TIMEOUT;
  return op.Buffers(kind == PLAIT_SEND ? data : nullptr, kind == PLAIT_RECV ? data : nullptr, bytes,
                    PLAIT_BYTE);
}

// If it fails or throws, it has posted nothing. Group::PostBatch may throw after it has posted.
plait_status PostAndForget(plait_group* group, std::span<const Op> ops) {
  if (ops.size() == 1) {
    plait_request* request = nullptr;
    const plait_status status = plait_group_post(group, ops.data(), &request);
    if (status == PLAIT_OK) plait_request_destroy(request);
    return status;
  }
  std::vector<const plait_op*> pointers(ops.size());
  std::ranges::transform(ops, pointers.begin(), [](const Op& op) { return &op; });
  std::vector<plait_request*> requests(ops.size());
  const plait_status status =
      plait_group_post_batch(group, pointers.data(), ops.size(), requests.data());
  if (status == PLAIT_OK) std::ranges::for_each(requests, plait_request_destroy);
  return status;
}

}  // namespace

struct Transport::Operation {
  enum class Role : uint8_t { kListening, kReceiving, kSending };

  Transport& transport;
  Role role;
  int32_t peer;
  std::string envelope{};
  std::string long_envelope{};
  Packet packet{};
  bool is_indirect = false;
  // Not atomic, since a group's callbacks run one at a time.
  size_t pending = 0;
  uint64_t received = 0;
  std::optional<Error> failure{};
  std::unique_ptr<Operation> next{};  // In the queue of finished operations.
};

Transport::Transport(Group group, std::function<void()> notify)
    : notify_(std::move(notify)),
      signer_(group.Key(), group.rank(), group.size()),
      peers_(group.size()),
      handle_(group.get()),
      group_(std::move(group)) {}

Transport::~Transport() {
  group_ = Group(nullptr);  // Runs every pending callback.
  // In a loop, since the queue may be too long to destroy recursively.
  while (finished_) finished_ = std::move(finished_->next);
}

void Transport::Start() {
  for (int32_t peer = 0; peer < group_.size(); ++peer) {
    for (int i = 0; i < kListeners; ++i) {
      Listen(std::make_unique<Operation>(*this, Operation::Role::kListening, peer,
                                         std::string(kEnvelopeBytes, '\0')));
    }
  }
}

void Transport::Listen(std::unique_ptr<Operation> operation) {
  std::array ops{
      P2pOp(PLAIT_RECV, operation->envelope.data(), kEnvelopeBytes, operation->peer, kEnvelopeTag)};
  Post(std::move(operation), ops);
}

void Transport::Post(std::unique_ptr<Operation> operation, std::span<Op> ops) {
  operation->pending = ops.size();
  for (Op& op : ops) {
    op.callback_context = operation.get();
    op.callback = [](void* context, const plait_result* result) {
      auto* const self = static_cast<Operation*>(context);
      assert(self->pending != 0);
      self->received = result->bytes;
      // A blob that there is no memory for is received into nothing.
      const bool is_dropped =
          result->status == PLAIT_ERROR_TRUNCATED && self->role == Operation::Role::kReceiving;
      if (result->status != PLAIT_OK && !is_dropped && !self->failure) {
        self->failure.emplace(result->status, plait_error_message());
      }
      if (--self->pending == 0) self->transport.Finish(std::unique_ptr<Operation>(self));
    };
  }
  const plait_status status = PostAndForget(handle_, ops);
  if (status == PLAIT_OK) return void(operation.release());
  if (status == PLAIT_ERROR_LIMIT && operation->role == Operation::Role::kSending) Check(status);
  operation->failure.emplace(status, plait_error_message());
  Finish(std::move(operation));
}

void Transport::Finish(std::unique_ptr<Operation> operation) {
  const bool sends = operation->role == Operation::Role::kSending;
  const bool is_queued = !sends || operation->failure || !operation->packet.blobs.empty();
  if (is_queued) {
    const MutexLock lock(mutex_);
    *finished_end_ = std::move(operation);
    finished_end_ = &(*finished_end_)->next;
  }
  if (sends) --unsent_;
  if (is_queued || watches_sends_) notify_();
}

void Transport::Send(int32_t peer, Packet packet) {
  Send(peer, {.tag = kPlainEnvelope, .head = std::move(packet.head)}, std::move(packet.blobs));
}

void Transport::Send(int32_t peer, Envelope envelope, std::vector<Blob> blobs) {
  const auto fresh_tag = [&] { return 1 + tags_++ % kBlobTags; };
  if (!blobs.empty()) envelope.tag = fresh_tag();
  for (const Blob& blob : blobs) envelope.sizes.push_back(blob.bytes);
  auto operation =
      std::make_unique<Operation>(*this, Operation::Role::kSending, peer, Encode(envelope));

  std::vector<Op> ops(1, Op(PLAIT_SEND));
  signer_.Sign(peer, operation->envelope);
  if (operation->envelope.size() > kEnvelopeBytes) {
    std::string& whole = operation->long_envelope = std::move(operation->envelope);
    const uint32_t tag = fresh_tag();
    operation->envelope = Encode(Envelope{tag, true, {whole.size()}});
    signer_.Sign(peer, operation->envelope);
    ops.push_back(P2pOp(PLAIT_SEND, whole.data(), whole.size(), peer, tag));
  }
  ops[0] =
      P2pOp(PLAIT_SEND, operation->envelope.data(), operation->envelope.size(), peer, kEnvelopeTag);
  for (const Blob& blob : blobs) {
    ops.push_back(P2pOp(PLAIT_SEND, blob.data.get(), blob.bytes, peer, envelope.tag));
  }
  operation->packet.blobs = std::move(blobs);
  ++unsent_;
  try {
    Post(std::move(operation), ops);
  } catch (...) {
    --unsent_;
    if (watches_sends_) notify_();
    throw;
  }
}

void Transport::Open(int32_t peer, std::string_view bytes, Listener& listener) {
  const std::optional<std::string_view> verified = signer_.Verify(peer, bytes);
  if (!verified) {
    // A genuine message may have been lost with it, and no worker should wait for that one.
    const std::string why =
        "an RPC message in the name of rank " + std::to_string(peer) +
        " was forged, altered or repeated; check who can reach the backend's ports";
    // First, since a program whose call fails may stop at once, and give the others another reason.
    plait_group_abort(group_.get(), why.c_str());
    return listener.OnPeerLost(peer, Error(PLAIT_ERROR_SYSTEM, why));
  }
  Envelope envelope = DecodeEnvelope(*verified);
  if (envelope.sizes.empty()) {
    if (envelope.tag == kPlainEnvelope) return listener.Deliver(peer, {std::move(envelope.head)});
    Peer& sender = peers_[peer];
    (envelope.tag == kLastEnvelope ? sender.has_last_envelope : sender.has_receipt) = true;
    return;
  }
  auto operation = std::make_unique<Operation>(*this, Operation::Role::kReceiving, peer);
  operation->is_indirect = envelope.is_indirect;
  operation->packet.head = std::move(envelope.head);
  std::vector<Op> ops;
  for (const uint64_t size : envelope.sizes) {
    const Blob& blob = operation->packet.blobs.emplace_back(Blob{AllocateBlob(size), size});
    if (!blob.data && envelope.is_indirect) throw std::bad_alloc();
    ops.push_back(P2pOp(PLAIT_RECV, blob.data.get(), blob.data ? size : 0, peer, envelope.tag));
  }
  Post(std::move(operation), ops);
  ++peers_[peer].receiving;
}

void Transport::EndSends() {
  if (std::exchange(has_ended_sends_, true)) return;
  WatchSends();
  try {
    for (int32_t peer = 0; peer < group_.size(); ++peer) Send(peer, {kLastEnvelope}, {});
  } catch (const std::exception& error) {
    // Out of memory. The others must not wait for what was never sent.
    plait_group_abort(handle_, error.what());
  }
}

void Transport::GiveReceiptIfDue(int32_t peer) {
  Peer& sender = peers_[peer];
  if (!sender.has_last_envelope || sender.has_given_receipt) return;
  if (sender.receiving != 0 || signer_.has_gap(peer)) return;
  Send(peer, {kReceiptEnvelope}, {});
  sender.has_given_receipt = true;
}

void Transport::Abandon(int32_t peer) { peers_[peer].is_abandoned = true; }

bool Transport::is_drained() const {
  const auto is_over = [](const Peer& peer) {
    return peer.is_abandoned || (peer.has_given_receipt && peer.has_receipt);
  };
  // A send to an abandoned peer may never end. Only receipts can be unsent to the others, and a
  // rank that misses one sees this one leave.
  return has_ended_sends_ && std::ranges::all_of(peers_, is_over) &&
         (has_sent_all() || std::ranges::any_of(peers_, &Peer::is_abandoned));
}

void Transport::Process(Listener& listener) {
  MutexLock lock(mutex_);
  std::unique_ptr<Operation> next = std::move(finished_);
  finished_end_ = &finished_;
  lock.unlock();
  while (std::unique_ptr<Operation> operation = std::move(next)) {
    next = std::move(operation->next);
    const int32_t peer = operation->peer;
    try {
      if (operation->failure) {
        Abandon(peer);
        listener.OnPeerLost(peer, *operation->failure);
      }
      if (operation->role == Operation::Role::kReceiving) --peers_[peer].receiving;
      if (operation->role == Operation::Role::kSending) {
        listener.DestroyOffPoller(std::move(operation));
      } else if (operation->failure) {
        continue;
      } else if (operation->role == Operation::Role::kListening) {
        Open(peer, std::string_view(operation->envelope).substr(0, operation->received), listener);
        Listen(std::move(operation));
      } else if (operation->is_indirect) {
        const Blob& blob = operation->packet.blobs[0];
        Open(peer, {static_cast<const char*>(blob.data.get()), blob.bytes}, listener);
      } else {
        listener.Deliver(peer, std::move(operation->packet));
      }
      GiveReceiptIfDue(peer);
    } catch (const std::exception& error) {
      Abandon(peer);
      listener.OnPeerLost(
          peer,
          Error(PLAIT_ERROR_SYSTEM, std::string("its message could not be read: ") + error.what()));
    }
  }
}

// Waits for a receive from this rank itself, which any thread can complete with a send.
bool Transport::Wait(uint64_t milliseconds) {
  try {
    if (!wakeup_) wakeup_ = group_.Post(P2pOp(PLAIT_RECV, nullptr, 0, group_.rank(), kWakeupTag));
  } catch (const std::exception&) {
    return false;
  }
  const plait_status status =
      plait_request_wait_for(wakeup_->get(), std::min(milliseconds, kMaxWaitMs), nullptr);
  if (status == PLAIT_OK) {
    wakeup_.reset();
    is_wakeup_sent_ = false;
  }
  return status == PLAIT_OK || status == PLAIT_PENDING;
}

void Transport::Interrupt() {
  if (is_wakeup_sent_.exchange(true)) return;
  const Op op = P2pOp(PLAIT_SEND, nullptr, 0, plait_group_rank(handle_), kWakeupTag);
  for (int attempt = 0; attempt < kMaxWakeupAttempts; ++attempt) {
    if (PostAndForget(handle_, {&op, 1}) == PLAIT_OK) return;
  }
  is_wakeup_sent_ = false;
}

}  // namespace plait::rpc::detail
