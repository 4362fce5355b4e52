#include "rpc/worker.h"

#include <algorithm>

#include "rpc/autograd/backward.h"
#include "rpc/responder.h"

namespace plait::rpc::detail {
namespace {

// Added to a call's depth, it gives the call threads of its own.
constexpr uint64_t kOwnThreadsDepth = uint64_t{1} << 32;

constexpr const char* kStopped = "its agent has stopped";
constexpr const char* kGone = "it died, stopped or was cut off";

// The poller must never wait for the program, as a destructor might for the GIL.
thread_local bool is_polling = false;

}  // namespace

Time DeadlineAfter(std::chrono::milliseconds timeout) {
  if (timeout.count() < 0) throw Error(PLAIT_ERROR_INVALID, "a timeout is negative; 0 means none");
  return timeout.count() == 0 || timeout > std::chrono::years(100) ? kNever : Deadline(timeout);
}

Worker::Worker(std::vector<std::string> names, Group group, Options chosen)
    : directory(std::move(names)),
      self(group.rank()),
      id(self),
      options(std::move(chosen)),
      scheduler(router, options.threads, SchedulerHooks()),
      router(std::move(group), [this] { scheduler.Notify(); }) {}

Worker::Worker(std::unique_ptr<Membership> membership, Route route, Options chosen)
    : self(membership->own().number),
      id(membership->own().id),
      options(std::move(chosen)),
      membership_(std::move(membership)),
      scheduler(router, options.threads, SchedulerHooks()),
      router(std::move(route), [this] { scheduler.Notify(); }) {}

Scheduler::Hooks Worker::SchedulerHooks() {
  return {[this] { Process(); }, [this](Time now) { return calls.Expire(now); },
          options.while_waiting, options.around_thread};
}

void Worker::Start(Change first) {
  directory.Add(first.members, first.next_number);
  // On the poller, so that no message is read before the router has all its routes.
  RunOnPoller([&] {
    router.Start(std::move(first.skipped));
    references.OnChange(first.epoch, directory.live());
  });
  membership_->Follow(*this, options.while_waiting);
}

void Worker::Stop() {
  if (scheduler.is_own_thread()) {
    throw Error(PLAIT_ERROR_INVALID, "an agent cannot be stopped from one of its own threads");
  }
  const MutexLock lock(stopping_);
  directory.MarkAllLost(Error(PLAIT_ERROR_ABORTED, "this worker's agent has stopped"));
  router.Abort(kStopped);
  calls.OnPeerLost(std::nullopt);
  if (membership_) {
    membership_->Stop();
    router.Abort(kStopped);  // It may have switched meanwhile.
  }
  references.Clear();
  scheduler.Stop();
  references.Clear();
  contexts.Clear();
}

void Worker::Process() {
  is_polling = true;
  if (poller_task_ != nullptr) std::packaged_task(std::move(*poller_task_.exchange(nullptr)))();
  router.Process(*this);
  is_polling = false;
}

void Worker::RunOnPoller(std::function<void()> task) {
  std::packaged_task<void()> packaged(std::move(task));
  std::future<void> done = packaged.get_future();
  poller_task_ = &packaged;
  scheduler.Notify();
  scheduler.PollUntil([&] { return done.wait_for(Time(0)) == std::future_status::ready; });
  done.get();
}

void Worker::OnChange(Change change, Route route) {
  RunOnPoller([&] {
    std::vector<int32_t> members = route.workers;
    std::ranges::sort(members);
    // First, so that whatever names a newcomer goes by a route that comes with its name.
    router.Switch(std::move(route), std::move(change.skipped));
    for (const int32_t peer : directory.live()) {
      if (!std::ranges::binary_search(members, peer))
        Lose(peer, Error(PLAIT_ERROR_PEER_LOST, kGone));
    }
    directory.Add(change.members, change.next_number);
    references.OnChange(change.epoch, std::move(members));
    contexts.OnChange();
  });
}

void Worker::OnExpelled(const Error& why) {
  RunOnPoller([&] { OnPeerLost(self, why); });
}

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
    router.Send(peer, Encode(frame));
  } catch (...) {
    references.OnUnpin(peer, frame.pin);
    throw;
  }
}

void Worker::SendOneWay(int32_t peer, const Frame& frame) noexcept {
  try {
    if (!is_lost(peer)) router.Send(peer, Encode(frame));
  } catch (const std::exception& error) {
    // Out of memory. The others must not wait for what was never sent.
    router.Abort(error.what());
  }
}

void Worker::SendToAll(const Frame& frame) noexcept {
  try {
    for (const int32_t peer : directory.live()) {
      if (peer != self) SendOneWay(peer, frame);
    }
  } catch (const std::exception& error) {
    router.Abort(error.what());
  }
}

void Worker::OnPeerLost(int32_t peer, const Error& why) {
  if (!membership_) {
    if (!Lose(peer, why)) return;
    references.OnChange(peer, directory.live());
    return contexts.OnChange();
  }
  if (peer != self) {
    // The core's text has the group's ranks, which mean nothing to the program.
    const bool is_gone =
        why.status() == PLAIT_ERROR_PEER_LOST || why.status() == PLAIT_ERROR_ABORTED;
    return void(Lose(peer, is_gone ? Error(PLAIT_ERROR_PEER_LOST, kGone) : why));
  }
  router.Abort(why.what());
  membership_->RequestStop();
  for (const int32_t each : directory.live()) Lose(each, why);
  directory.MarkAllLost(why);
}

bool Worker::Lose(int32_t peer, const Error& why) {
  if (!directory.MarkLost(peer, why)) return false;
  calls.OnPeerLost(peer);
  references.OnPeerLost(peer);
  contexts.OnPeerLost(peer);
  return true;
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
  Frame frame = Decode(std::move(packet), directory.next_number());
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
    departure.CheckRequest(peer, frame);
    switch (frame.kind) {
      case Kind::kLeave:
        return departure.OnLeave(peer, responder);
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
      return references.OnFlushed(peer, frame.numbers[0]);
    case Kind::kRelease:
      return contexts.OnRelease(frame.numbers);
    case Kind::kAbort:
      return OnAbort(*this, frame);
    default:
      return shutdown.OnReport(peer, frame.numbers[0], frame.numbers[1] != 0);
  }
}

}  // namespace plait::rpc::detail
