#include "rpc/worker.h"

#include "rpc/autograd/backward.h"
#include "rpc/responder.h"

namespace plait::rpc::detail {
namespace {

// Added to a call's depth, it gives the call threads of its own.
constexpr uint64_t kOwnThreadsDepth = uint64_t{1} << 32;

// The poller must never wait for the program, as a destructor might for the GIL.
thread_local bool is_polling = false;

}  // namespace

Time DeadlineAfter(std::chrono::milliseconds timeout) {
  if (timeout.count() < 0) throw Error(PLAIT_ERROR_INVALID, "a timeout is negative; 0 means none");
  return timeout.count() == 0 || timeout > std::chrono::years(100) ? kNever : Deadline(timeout);
}

Worker::Worker(std::vector<std::string> all_names, Group group, Options chosen)
    : names(std::move(all_names)),
      self(group.rank()),
      size(group.size()),
      options(std::move(chosen)),
      lost_(size),
      scheduler(transport, options.threads,
                {[this] {
                   is_polling = true;
                   transport.Process(*this);
                   is_polling = false;
                 },
                 [this](Time now) { return calls.Expire(now); }, options.while_waiting,
                 options.around_thread}),
      transport(std::move(group), [this] { scheduler.Notify(); }) {}

void Worker::Stop() {
  if (scheduler.is_own_thread()) {
    throw Error(PLAIT_ERROR_INVALID, "an agent cannot be stopped from one of its own threads");
  }
  const MutexLock lock(stopping_);
  for (std::atomic<bool>& each : lost_) each = true;
  plait_group_abort(transport.group().get(), "its agent has stopped");
  for (int32_t peer = 0; peer < size; ++peer) {
    calls.OnPeerLost(peer, Error(PLAIT_ERROR_ABORTED, "this worker's agent has stopped"));
  }
  references.Clear();
  scheduler.Stop();
  references.Clear();
  contexts.Clear();
}

std::string Worker::NameOf(int32_t worker) const { return "worker \"" + names[worker] + "\""; }

Engine& Worker::engine() const {
  if (!options.engine) {
    throw Error(PLAIT_ERROR_UNSUPPORTED, NameOf(self) + " has no autograd engine in its options");
  }
  return *options.engine;
}

void Worker::DestroyOffPoller(std::shared_ptr<void> garbage) {
  if (is_polling) scheduler.Submit(ThreadPool::kSystem, 0, [garbage = std::move(garbage)] {});
}

std::shared_ptr<Call> Worker::NewCall(int32_t peer, std::string title, Timeout timeout) {
  if (peer < 0 || peer >= size) {
    throw Error(PLAIT_ERROR_NOT_FOUND,
                "there is no worker " + std::to_string(peer) + " among " + std::to_string(size));
  }
  auto call = std::make_shared<Call>();
  call->worker = weak_from_this();
  call->peer = peer;
  call->title = std::move(title);
  call->timeout = timeout.value_or(options.timeout);
  call->deadline = DeadlineAfter(call->timeout);
  return call;
}

void Worker::SendUserRequest(const std::shared_ptr<Call>& call, Frame frame, Message message) {
  scheduler.MarkBlocked();
  frame.depth = call->depth = scheduler.depth();
  frame.context = call->context = current_context;
  frame.is_constant = frame.context != 0 && options.engine && !options.engine->IsRecording();
  call->is_limited = true;
  call->bytes = message.bytes.size();
  for (const Tensor& tensor : message.tensors) call->bytes += tensor.bytes;
  SendRequest(call, std::move(frame), std::move(message));
}

void Worker::SendRequest(const std::shared_ptr<Call>& call, Frame frame, Message message) {
  if (!calls.Admit(call)) return;
  frame.call = call->id;
  try {
    Send(call->peer, std::move(frame), std::move(message));
  } catch (...) {
    calls.Settle(call->peer, call->id, {}, Failure::Current());
  }
}

void Worker::Send(int32_t peer, Frame frame, Message message) {
  if (is_lost(peer)) return;
  frame.bytes = std::move(message.bytes);
  frame.tensors = std::move(message.tensors);
  References::Handles handles;
  for (const Ref& ref : message.refs) {
    if (ref.handle_->worker.lock().get() != this) {
      throw Error(PLAIT_ERROR_INVALID, "a reference belongs to another agent");
    }
    frame.refs.push_back(handles.emplace_back(ref.handle_)->name);
  }
  contexts.OnSend(peer, frame);
  if (!handles.empty()) frame.pin = references.Pin(peer, std::move(handles));
  try {
    transport.Send(peer, Encode(frame));
  } catch (...) {
    references.OnUnpin(peer, frame.pin);
    throw;
  }
}

void Worker::SendOneWay(int32_t peer, const Frame& frame) noexcept {
  try {
    if (!is_lost(peer)) transport.Send(peer, Encode(frame));
  } catch (const std::exception& error) {
    // Out of memory. The others must not wait for what was never sent.
    plait_group_abort(transport.group().get(), error.what());
  }
}

void Worker::SendToAll(const Frame& frame) noexcept {
  for (int32_t peer = 0; peer < size; ++peer) {
    if (peer != self) SendOneWay(peer, frame);
  }
}

void Worker::OnPeerLost(int32_t peer, const Error& why) {
  if (is_lost(peer)) return;
  // First, so that whoever sees the loss finds its cause.
  calls.OnPeerLost(peer, why);
  lost_[peer] = true;
  references.OnPeerLost(peer);
  contexts.OnPeerLost(peer);
}

Message Worker::Unpack(int32_t peer, Frame& frame) {
  Message message;
  for (std::shared_ptr<Handle>& handle : references.Receive(peer, frame)) {
    message.refs.emplace_back(std::move(handle));
  }
  for (const Tensor& tensor : frame.tensors) {
    if (tensor.data) continue;
    throw Error(PLAIT_ERROR_LIMIT, NameOf(self) + " has no memory for a tensor of " +
                                       std::to_string(tensor.bytes) + " bytes");
  }
  contexts.OnReceive(peer, frame);
  message.bytes = std::move(frame.bytes);
  message.tensors = std::move(frame.tensors);
  return message;
}

void Worker::Deliver(int32_t peer, Packet packet) {
  if (is_lost(peer)) return;
  Frame frame = Decode(std::move(packet), size);
  frame.is_request() ? HandleRequest(peer, std::move(frame)) : HandleOneWay(peer, std::move(frame));
}

void Worker::HandleRequest(int32_t peer, Frame frame) {
  // Calls that overtook this one may be waiting for its value, on every thread of its depth.
  if (frame.kind == Kind::kCreate && references.is_known(frame.numbers[0]))
    frame.depth += kOwnThreadsDepth;
  const auto responder = std::make_shared<Responder>(
      *this, peer, frame,
      frame.kind == Kind::kCreate ? references.Start(frame.numbers[0], peer) : nullptr);
  try {
    Message arguments = Unpack(peer, frame);
    switch (frame.kind) {
      case Kind::kHold:
        references.OnHold(peer, frame.numbers[0]);
        return responder->Send(Message{});
      case Kind::kFetch: {
        const std::shared_ptr<OwnedValue> owned = references.Find(frame.numbers[0]);
        return references.WhenReady(*owned, [this, owned, responder] {
          scheduler.Submit(ThreadPool::kSystem, 0, [owned, responder] {
            owned->failure ? responder->Forward(*owned->failure) : responder->Send(owned->value);
          });
        });
      }
      case Kind::kDiscover:
        return OnDiscover(*this, frame, responder);
      case Kind::kGradient:
        frame.tensors = std::move(arguments.tensors);
        return OnGradient(*this, std::move(frame), responder);
      default:
        return Run(frame, std::move(arguments), responder);
    }
  } catch (...) {
    responder->Fail(Failure::Current());
  }
}

void Worker::Run(const Frame& frame, Message arguments, std::shared_ptr<Responder> responder) {
  const auto function = options.functions.find(frame.name);
  if (function == options.functions.end()) {
    throw Error(PLAIT_ERROR_NOT_FOUND, "there is no function \"" + frame.name + "\"");
  }
  scheduler.Submit(ThreadPool::kFunctions, frame.depth,
                   [&run = function->second, context = frame.context,
                    arguments = std::move(arguments), responder = std::move(responder)]() mutable {
                     const ContextScope scope(context);
                     try {
                       run(std::move(arguments), Reply(responder));
                     } catch (...) {
                       responder->Fail(Failure::Current());
                     }
                   });
}

void Worker::HandleOneWay(int32_t peer, Frame frame) {
  switch (frame.kind) {
    case Kind::kReply: {
      Message reply;
      std::optional<Failure> error;
      try {
        reply = Unpack(peer, frame);
      } catch (...) {
        error = Failure::Current();
      }
      return calls.Settle(peer, frame.call, std::move(reply), error);
    }
    case Kind::kFailure:
      return calls.Settle(peer, frame.call, {}, Failure::In(frame));
    case Kind::kDrop:
      return references.OnDrop(peer, frame.numbers[0]);
    case Kind::kUnpin:
      return references.OnUnpin(peer, frame.numbers[0]);
    case Kind::kFlushed:
      return references.OnFlushed(peer, static_cast<int32_t>(frame.numbers[0]));
    case Kind::kRelease:
      return contexts.OnRelease(frame.numbers);
    case Kind::kAbort:
      return OnAbort(*this, frame);
    default:
      return shutdown.OnReport(peer, frame.numbers[0], frame.numbers[1] != 0);
  }
}

}  // namespace plait::rpc::detail
