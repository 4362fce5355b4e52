// The public classes, which forward to a Worker.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "rpc/autograd/backward.h"
#include "rpc/responder.h"
#include "rpc/worker.h"

namespace plait::rpc {
namespace {

using detail::Kind;
using detail::Worker;

using detail::kLongestName;

// Allgathered at the start, so that every worker finds the same errors.
struct WorkerInfo {
  uint64_t wire_version = detail::kWireVersion;
  char name[kLongestName + 1] = {};
  detail::Bits128 signature{};
};

detail::Bits128 SignatureOf(const WorkerInfo& info, const Group& group, size_t rank) {
  return detail::SignForAll(group.Key(), static_cast<int32_t>(rank),
                            {info.name, sizeof(info.name)});
}

std::vector<std::string> ExchangeNames(const Group& group, const std::string& name) {
  std::vector<WorkerInfo> all(group.size());
  WorkerInfo& own = all[group.rank()];
  if (name.size() <= kLongestName && name.find('\0') == std::string::npos) {
    name.copy(own.name, kLongestName);
  }
  own.signature = SignatureOf(own, group, group.rank());
  group.Run(Op(PLAIT_ALLGATHER).Buffers(&own, all.data(), sizeof(own), PLAIT_BYTE));
  std::vector<std::string> names;
  std::map<std::string, size_t> ranks;
  for (const WorkerInfo& each : all) {
    const std::string rank = "rank " + std::to_string(names.size());
    const std::string& given = names.emplace_back(each.name, strnlen(each.name, kLongestName));
    if (each.wire_version != detail::kWireVersion) {
      throw Error(PLAIT_ERROR_MISMATCH, rank + " has another version of Plait's RPC");
    }
    if (!detail::AreEqual(each.signature, SignatureOf(each, group, names.size() - 1))) {
      throw Error(PLAIT_ERROR_SYSTEM, "the name of " + rank + " does not bear its signature");
    }
    if (given.empty()) throw Error(PLAIT_ERROR_INVALID, rank + " needs a name of 1 to 127 bytes");
    if (const auto [first, is_new] = ranks.emplace(given, names.size() - 1); !is_new) {
      std::string text = "rank " + std::to_string(first->second) + " and " + rank;
      text += " are both named \"" + given + "\"";
      throw Error(PLAIT_ERROR_MISMATCH, text);
    }
  }
  return names;
}

void CheckOptions(const Options& options) {
  if (options.threads == 0 || options.max_pending == 0) {
    throw Error(PLAIT_ERROR_INVALID, "an agent needs at least one thread, and room for one call");
  }
  detail::DeadlineAfter(options.timeout);
}

void CheckUsable(const Group& group) {
  if (!group) throw Error(PLAIT_ERROR_INVALID, "the agent was given a null group");
  if ((group.capabilities() & (PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ON_DEVICE)) ==
      PLAIT_CAPABILITY_TAGGED) {
    return;
  }
  throw Error(PLAIT_ERROR_UNSUPPORTED, "RPC needs a tagged backend for host memory, which " +
                                           group.backend() + " is not; give it auto");
}

std::shared_ptr<Worker> Alive(const std::weak_ptr<Worker>& weak) {
  if (std::shared_ptr<Worker> worker = weak.lock()) return worker;
  throw Error(PLAIT_ERROR_ABORTED, "this worker's agent has stopped");
}

[[noreturn]] void ThrowNotLocal(const Worker& worker, int32_t owner) {
  if (!worker.is_lost(owner)) {
    throw Error(PLAIT_ERROR_INVALID, "the value is on " + worker.NameOf(owner) + "; fetch it");
  }
  const Error why = worker.directory.LossOf(owner);
  throw Error(why.status(), "the value was lost with " + worker.NameOf(owner) + ": " + why.what());
}

std::string TitleOf(const std::string& function) {
  return function.empty() ? "a call" : "calling \"" + function + "\"";
}

}  // namespace

int32_t Ref::owner() const { return handle_->owner ? handle_->owner->id : -1; }
std::string Ref::owner_name() const { return handle_->owner ? handle_->owner->name : ""; }
uint64_t Ref::id() const { return handle_->name.id; }
bool Ref::is_owner() const { return handle_->owned != nullptr; }

// PyTorch holds a call back until the references in it are confirmed. Waiting here gives the same
// answer, and costs the other calls no round trip.
bool Ref::is_confirmed() const {
  if (const std::shared_ptr<Worker> worker = handle_->worker.lock()) {
    worker->scheduler.Await([this] { return !handle_->has_pending_hold; },
                            detail::DeadlineAfter(worker->options.timeout));
  }
  return is_owner() || handle_->is_counted;
}

Future Ref::Fetch(Timeout timeout) const {
  const auto& creation = handle_->creation;
  if (creation && creation->is_done && creation->error) return Future(creation);
  const std::shared_ptr<Worker> worker = Alive(handle_->worker);
  const auto call = worker->NewCall(handle_->name.owner, "fetching a value", timeout);
  call->when_settled = [held = handle_](detail::Call& /*settled*/) {};
  worker->SendUserRequest(call, {Kind::kFetch, {id()}});
  return Future(call);
}

std::shared_ptr<const Value> Ref::LocalValue(Timeout timeout) const {
  const detail::OwnedValue* const owned = handle_->owned.get();
  if (owned == nullptr || !owned->is_ready) {
    const std::shared_ptr<Worker> worker = Alive(handle_->worker);
    if (owned == nullptr) ThrowNotLocal(*worker, handle_->name.owner);
    const detail::Time deadline = detail::DeadlineAfter(timeout.value_or(worker->options.timeout));
    if (!worker->scheduler.Await([&] { return owned->is_ready.load(); }, deadline)) {
      throw Error(PLAIT_ERROR_TIMEOUT, "the wait timed out before the value was made");
    }
  }
  if (owned->failure) throw owned->failure->ToError();
  return owned->value;
}

bool Future::done() const {
  // Only a poller expires calls, and there may be none.
  if (!call_->is_done && detail::Now() >= call_->deadline) {
    if (const std::shared_ptr<Worker> worker = call_->worker.lock()) {
      worker->calls.Expire(detail::Now());
    }
  }
  return call_->is_done;
}

const Message& Future::Wait() const {
  if (const std::shared_ptr<Worker> worker = call_->worker.lock()) {
    worker->scheduler.Await([this] { return call_->is_done.load(); }, detail::kNever);
  }
  if (call_->error) throw call_->error->ToError();
  return call_->reply;
}

void Future::Then(std::function<void(const Future&)> continuation) const {
  // The continuation runs in a deleter, and so also if a stopping agent drops its job.
  std::shared_ptr<void> last(
      nullptr, [self = *this, run = std::move(continuation)](void* /*unused*/) {
        const detail::ContextScope scope(self.call_->context);
        try {
          run(self);
        } catch (const std::exception& error) {
          std::fprintf(stderr, "plait: a continuation threw: %s\n", error.what());
        } catch (...) {
          std::fputs("plait: a continuation threw something that is no std::exception\n", stderr);
        }
      });
  const std::shared_ptr<Worker> worker = call_->worker.lock();
  if (!worker) return;
  worker->scheduler.AddPollRequests(1);
  worker->calls.WhenDone(call_, [&scheduler = worker->scheduler,
                                 last = std::move(last)](detail::Call& call) mutable {
    scheduler.AddPollRequests(-1);
    scheduler.Submit(detail::ThreadPool::kContinuations, call.depth, [last = std::move(last)] {});
  });
}

void Reply::Send(Message result) const { responder_->Send(std::move(result)); }
void Reply::Send(std::shared_ptr<const Value> result) const { responder_->Send(std::move(result)); }
void Reply::Fail(const std::string& kind, const std::string& text) const {
  responder_->Fail({PLAIT_ERROR_SYSTEM, kind, text});
}

Agent::Agent(const std::string& name, Group group, Options options) {
  CheckUsable(group);
  CheckOptions(options);
  std::vector<std::string> names = ExchangeNames(group, name);
  worker_ = std::make_shared<Worker>(std::move(names), std::move(group), std::move(options));
  worker_->router.Start();
}

Agent::Agent(const std::string& name, int32_t id, const GroupConfig& config, Options options) {
  CheckOptions(options);
  auto membership = std::make_unique<detail::Membership>(name, id, config);
  auto [change, route] = membership->Enter(options.while_waiting);
  worker_ = std::make_shared<Worker>(std::move(membership), std::move(route), std::move(options));
  try {
    worker_->Start(std::move(change));
  } catch (...) {
    Stop();
    throw;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): on its own thread, it could only deadlock.
Agent::~Agent() { Stop(); }

void Agent::Stop() { worker_->Stop(); }

void Agent::Shutdown(std::chrono::milliseconds timeout) {
  const detail::Time deadline = detail::DeadlineAfter(timeout);
  try {
    if (!worker_->scheduler.is_own_thread() && !has_stopped()) {
      worker_->directory.is_fixed ? worker_->shutdown.Run(deadline)
                                  : worker_->departure.Run(deadline);
    }
  } catch (...) {
    Stop();
    throw;
  }
  Stop();
}

bool Agent::has_stopped() const { return worker_->is_lost(worker_->self); }
int32_t Agent::self() const { return worker_->id; }

const std::vector<std::string>& Agent::names() const {
  if (worker_->directory.is_fixed) return worker_->directory.fixed_names;
  throw Error(PLAIT_ERROR_INVALID, "this job's workers come and go; call workers(), not names()");
}

std::map<int32_t, std::string> Agent::workers() const { return worker_->directory.LiveNames(); }
int32_t Agent::Find(std::string_view name) const { return worker_->directory.IdOf(name); }

Counts Agent::counts() const {
  return {worker_->calls.unanswered(), worker_->references.values(),
          worker_->references.references(), worker_->contexts.count()};
}

Future Agent::Call(int32_t worker, std::string function, Message arguments, Timeout timeout) {
  const auto call =
      worker_->NewCall(worker_->directory.NumberOf(worker), TitleOf(function), timeout);
  worker_->SendUserRequest(call, {.name = std::move(function)}, std::move(arguments));
  return Future(call);
}

Ref Agent::Remote(int32_t worker, std::string function, Message arguments, Timeout timeout) {
  const auto call =
      worker_->NewCall(worker_->directory.NumberOf(worker), TitleOf(function), timeout);
  const std::shared_ptr<detail::Handle> handle = worker_->references.Make(call->peer);
  handle->creation = call;
  // The owner has counted the handle even if the call timed out. An unsent call throws below.
  call->when_settled = [handle](detail::Call& /*settled*/) { handle->is_counted = true; };
  worker_->SendUserRequest(
      call, {.kind = Kind::kCreate, .numbers = {handle->name.id}, .name = std::move(function)},
      std::move(arguments));
  if (call->is_done && call->error) throw call->error->ToError();
  return Ref(handle);
}

Ref Agent::Own(std::shared_ptr<const Value> value) {
  if (!value) throw Error(PLAIT_ERROR_INVALID, "the value is null");
  const std::shared_ptr<detail::Handle> handle = worker_->references.Make(worker_->self);
  worker_->references.Resolve(*handle->owned, std::move(value), std::nullopt);
  return Ref(handle);
}

Context::Context(const Agent& agent) : worker_(agent.worker_) {
  if (Current() != 0) {
    throw Error(PLAIT_ERROR_INVALID, "this thread is already in an autograd context");
  }
  id_ = worker_->contexts.Create();
  detail::current_context = id_;
}

Context::~Context() {
  if (Current() == id_) detail::current_context = 0;
  worker_->contexts.Release(id_);
}

uint64_t Context::Current() { return detail::current_context; }

void Context::Backward(const Agent& agent, uint64_t id, const std::vector<Variable>& losses,
                       bool retain_graph) {
  if (losses.empty() || std::ranges::count(losses, nullptr) != 0) {
    throw Error(PLAIT_ERROR_INVALID,
                "a backward pass needs losses, and each must require a gradient");
  }
  detail::Backward(*agent.worker_, id, losses, retain_graph);
}

Gradients Context::GradientsOf(const Agent& agent, uint64_t id) {
  const std::shared_ptr<detail::ContextState> context = agent.worker_->contexts.Find(id);
  const MutexLock lock(context->gradients_mutex);
  return context->gradients;
}

}  // namespace plait::rpc
