#include "rpc/transport.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace plait::rpc::detail {
namespace {

constexpr uint32_t kEnvelopeTag = 0;
constexpr uint32_t kBellTag = UINT32_MAX;
constexpr uint32_t kBlobTags = uint32_t{1} << 31;
// One stays posted while the other is being read.
constexpr int kListeners = 2;
constexpr int kMostRingAttempts = 4;
// How late a wake-up can be while there is no memory to post it.
constexpr uint64_t kLongestNapMs = 5000;

Op Moving(plait_kind kind, void* data, uint64_t bytes, int32_t peer, uint32_t tag) {
  Op op = Op(kind).Peer(peer).Tag(tag);
  op.timeout_ms = PLAIT_NO_TIMEOUT;
  return op.Buffers(kind == PLAIT_SEND ? data : nullptr, kind == PLAIT_RECV ? data : nullptr, bytes,
                    PLAIT_BYTE);
}

// If it fails or throws, it has posted nothing. Group::PostBatch may throw after it has posted.
plait_status PostAndForget(const Group& group, std::span<const Op> ops) {
  if (ops.size() == 1) {
    plait_request* request = nullptr;
    const plait_status status = plait_group_post(group.get(), ops.data(), &request);
    if (status == PLAIT_OK) plait_request_destroy(request);
    return status;
  }
  std::vector<const plait_op*> pointers(ops.size());
  std::ranges::transform(ops, pointers.begin(), [](const Op& op) { return &op; });
  std::vector<plait_request*> requests(ops.size());
  const plait_status status =
      plait_group_post_batch(group.get(), pointers.data(), ops.size(), requests.data());
  if (status == PLAIT_OK) std::ranges::for_each(requests, plait_request_destroy);
  return status;
}

}  // namespace

struct Transport::Transfer {
  enum class Role : uint8_t { kListening, kReceiving, kSending };

  Transport& transport;
  Role role;
  int32_t peer;
  std::string envelope{};
  std::string long_envelope{};
  Packet packet{};
  bool is_indirect = false;
  // A group's callbacks run one at a time.
  size_t pending = 0;
  uint64_t received = 0;
  std::optional<Error> failure{};
  Transfer* next = nullptr;  // In a queue.
};

Transport::Queue::~Queue() {
  while (Pop()) {
  }
}

void Transport::Queue::Push(std::unique_ptr<Transfer> transfer) {
  transfer->next = nullptr;
  Transfer*& link = first_ != nullptr ? last_->next : first_;
  last_ = link = transfer.release();
}

std::unique_ptr<Transport::Transfer> Transport::Queue::Pop() {
  return std::unique_ptr<Transfer>(first_ != nullptr ? std::exchange(first_, first_->next)
                                                     : nullptr);
}

Transport::Transport(Group group, std::function<void()> notify)
    : notify_(std::move(notify)),
      signer_(group.Key(), group.rank(), group.size()),
      group_(std::move(group)) {}

// The group goes first, and runs every callback.
Transport::~Transport() = default;

void Transport::Start() {
  for (int32_t peer = 0; peer < group_.size(); ++peer) {
    for (int i = 0; i < kListeners; ++i) {
      Listen(std::make_unique<Transfer>(*this, Transfer::Role::kListening, peer,
                                        std::string(kEnvelopeBytes, '\0')));
    }
  }
}

void Transport::Listen(std::unique_ptr<Transfer> transfer) {
  std::array ops{
      Moving(PLAIT_RECV, transfer->envelope.data(), kEnvelopeBytes, transfer->peer, kEnvelopeTag)};
  Post(std::move(transfer), ops);
}

void Transport::Post(std::unique_ptr<Transfer> transfer, std::span<Op> ops) {
  transfer->pending = ops.size();
  for (Op& op : ops) {
    op.callback_context = transfer.get();
    op.callback = [](void* context, const plait_result* result) {
      auto* const self = static_cast<Transfer*>(context);
      self->received = result->bytes;
      // A blob that there is no memory for is received into nothing.
      const bool is_dropped =
          result->status == PLAIT_ERROR_TRUNCATED && self->role == Transfer::Role::kReceiving;
      if (result->status != PLAIT_OK && !is_dropped && !self->failure) {
        self->failure.emplace(result->status, plait_error_message());
      }
      if (--self->pending == 0) self->transport.Finish(std::unique_ptr<Transfer>(self));
    };
  }
  const plait_status status = PostAndForget(group_, ops);
  if (status == PLAIT_OK) return void(transfer.release());
  if (status == PLAIT_ERROR_LIMIT && transfer->role == Transfer::Role::kSending) Check(status);
  transfer->failure.emplace(status, plait_error_message());
  Finish(std::move(transfer));
}

void Transport::Finish(std::unique_ptr<Transfer> transfer) {
  const bool sends = transfer->role == Transfer::Role::kSending;
  const bool is_queued = !sends || transfer->failure || !transfer->packet.blobs.empty();
  if (is_queued) {
    const std::lock_guard lock(mutex_);
    finished_.Push(std::move(transfer));
  }
  if (sends) --unsent_;
  if (is_queued || watches_sends_) notify_();
}

void Transport::Send(int32_t peer, Packet packet) {
  const auto fresh_tag = [&] { return 1 + tags_++ % kBlobTags; };
  Envelope envelope{.tag = packet.blobs.empty() ? 0 : fresh_tag(), .head = std::move(packet.head)};
  for (const Blob& blob : packet.blobs) envelope.sizes.push_back(blob.bytes);
  auto transfer =
      std::make_unique<Transfer>(*this, Transfer::Role::kSending, peer, Encode(envelope));

  std::vector<Op> ops(1, Op(PLAIT_SEND));
  signer_.Sign(peer, transfer->envelope);
  if (transfer->envelope.size() > kEnvelopeBytes) {
    std::string& whole = transfer->long_envelope = std::move(transfer->envelope);
    const uint32_t tag = fresh_tag();
    transfer->envelope = Encode(Envelope{tag, true, {whole.size()}});
    signer_.Sign(peer, transfer->envelope);
    ops.push_back(Moving(PLAIT_SEND, whole.data(), whole.size(), peer, tag));
  }
  ops[0] =
      Moving(PLAIT_SEND, transfer->envelope.data(), transfer->envelope.size(), peer, kEnvelopeTag);
  for (const Blob& blob : packet.blobs) {
    ops.push_back(Moving(PLAIT_SEND, blob.data.get(), blob.bytes, peer, envelope.tag));
  }
  transfer->packet.blobs = std::move(packet.blobs);
  ++unsent_;
  try {
    Post(std::move(transfer), ops);
  } catch (...) {
    --unsent_;
    if (watches_sends_) notify_();
    throw;
  }
}

void Transport::Open(int32_t peer, std::string_view bytes, Listener& listener) {
  const std::optional<std::string_view> verified = signer_.Verify(peer, bytes);
  if (!verified) {
    // A true message may have been lost with it, and no worker should wait for that.
    const std::string why =
        "an RPC message in the name of rank " + std::to_string(peer) +
        " was forged, altered or repeated; check who can reach the backend's ports";
    listener.Lose(peer, Error(PLAIT_ERROR_SYSTEM, why));
    plait_group_abort(group_.get(), why.c_str());
    return;
  }
  Envelope envelope = DecodeEnvelope(*verified);
  if (envelope.sizes.empty()) return listener.Deliver(peer, {std::move(envelope.head)});
  auto transfer = std::make_unique<Transfer>(*this, Transfer::Role::kReceiving, peer);
  transfer->is_indirect = envelope.is_indirect;
  transfer->packet.head = std::move(envelope.head);
  std::vector<Op> ops;
  for (const uint64_t size : envelope.sizes) {
    const Blob& blob = transfer->packet.blobs.emplace_back(Blob{AllocateBlob(size), size});
    if (!blob.data && envelope.is_indirect) throw std::bad_alloc();
    ops.push_back(Moving(PLAIT_RECV, blob.data.get(), blob.data ? size : 0, peer, envelope.tag));
  }
  Post(std::move(transfer), ops);
}

void Transport::Process(Listener& listener) {
  std::unique_lock lock(mutex_);
  Queue finished = std::move(finished_);
  lock.unlock();
  while (std::unique_ptr<Transfer> transfer = finished.Pop()) {
    const int32_t peer = transfer->peer;
    try {
      if (transfer->failure) listener.Lose(peer, *transfer->failure);
      if (transfer->role == Transfer::Role::kSending) {
        listener.Discard(std::move(transfer));
      } else if (transfer->failure) {
        continue;
      } else if (transfer->role == Transfer::Role::kListening) {
        Open(peer, std::string_view(transfer->envelope).substr(0, transfer->received), listener);
        Listen(std::move(transfer));
      } else if (transfer->is_indirect) {
        const Blob& blob = transfer->packet.blobs[0];
        Open(peer, {static_cast<const char*>(blob.data.get()), blob.bytes}, listener);
      } else {
        listener.Deliver(peer, std::move(transfer->packet));
      }
    } catch (const std::exception& error) {
      listener.Lose(peer, Error(PLAIT_ERROR_SYSTEM,
                                std::string("its message could not be read: ") + error.what()));
    }
  }
}

// A receive from oneself is something to wait for that any thread can complete.
bool Transport::Nap(uint64_t milliseconds) {
  try {
    if (!bell_) bell_ = group_.Post(Moving(PLAIT_RECV, nullptr, 0, group_.rank(), kBellTag));
  } catch (const std::exception&) {
    return false;
  }
  const plait_status status =
      plait_request_wait_for(bell_->get(), std::min(milliseconds, kLongestNapMs), nullptr);
  if (status == PLAIT_OK) {
    bell_.reset();
    has_rung_ = false;
  }
  return status == PLAIT_OK || status == PLAIT_PENDING;
}

void Transport::Ring() {
  if (has_rung_.exchange(true)) return;
  const Op op = Moving(PLAIT_SEND, nullptr, 0, group_.rank(), kBellTag);
  for (int attempt = 0; attempt < kMostRingAttempts; ++attempt) {
    if (PostAndForget(group_, {&op, 1}) == PLAIT_OK) return;
  }
  has_rung_ = false;
}

}  // namespace plait::rpc::detail
