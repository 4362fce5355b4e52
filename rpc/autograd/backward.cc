#include "rpc/autograd/backward.h"

#include <algorithm>
#include <utility>

#include "rpc/autograd/pass.h"
#include "rpc/responder.h"
#include "rpc/worker.h"

namespace plait::rpc::detail {
namespace {

// Shared by a request and the requests that it causes. Destroying the last copy answers the first.
using Completion = std::shared_ptr<void>;

Completion RespondOnCompletion(const std::shared_ptr<Pass>& pass,
                               const std::shared_ptr<Responder>& responder) {
  return {nullptr, [pass, responder](void* /*unused*/) {
            const std::optional<Failure> failure = pass->failure();
            failure ? responder->Forward(*failure) : responder->Send(Message{});
          }};
}

std::shared_ptr<Pass> FindOrAddPass(ContextState& context, uint64_t id) {
  const MutexLock lock(context.mutex);
  std::shared_ptr<Pass>& pass = context.passes[id];
  if (!pass) pass = std::make_shared<Pass>(id, context.id);
  return pass;
}

// False if the pass had failed already.
bool FailHere(Worker& worker, Pass& pass, const Failure& failure) {
  std::shared_ptr<void> held = pass.Fail(failure);
  if (!held) return false;
  worker.scheduler.Wake();
  worker.DestroyOffPoller(std::move(held));
  return true;
}

void FailEverywhere(Worker& worker, Pass& pass, const Failure& failure) {
  if (!FailHere(worker, pass, failure)) return;
  Frame frame = failure.ToFrame(Kind::kAbort);
  frame.numbers.push_back(pass.id);
  frame.context = pass.context;
  worker.SendToAll(frame);
}

// One request's, or the root's, handle on a pass. A failure within Attempt fails it everywhere.
struct Participant {
  Participant(Worker& host, uint64_t context_id, uint64_t pass_id)
      : worker(host),
        context(host.contexts.Find(context_id)),
        pass(FindOrAddPass(*context, pass_id)) {}

  template <typename Work>
  void Attempt(Work work) const {
    try {
      work();
    } catch (...) {
      FailEverywhere(worker, *pass, Failure::Current().On(worker.NameOf(worker.self)));
    }
  }

  void SendRequest(int32_t peer, Frame frame, Message message, const Completion& completion) const {
    const std::shared_ptr<Call> call = worker.NewCall(peer, "the backward pass", {});
    call->when_done.emplace_back([&worker = worker, pass = pass, completion](Call& done) {
      if (done.error) FailEverywhere(worker, *pass, *done.error);
    });
    frame.context = context->id;
    worker.SendRequest(call, std::move(frame), std::move(message));
  }

  // `pairs` has a message and an index for each tensor.
  SentVariables Sent(std::span<const uint64_t> pairs) const {
    const MutexLock lock(context->mutex);
    SentVariables variables;
    for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
      const auto sent = context->sent.find(pairs[i]);
      const uint64_t index = pairs[i + 1];
      if (sent == context->sent.end() || index >= sent->second.size() || !sent->second[index]) {
        throw Error(PLAIT_ERROR_INVALID, "a gradient is wanted for a tensor that was not sent");
      }
      variables[pairs[i]].emplace(index, sent->second[index]);
    }
    return variables;
  }

  // One request names many messages, since a deep graph may reach thousands at once.
  void Discover(std::span<const Variable> losses, const SentVariables& sent,
                const Completion& completion) const {
    constexpr size_t kMostTensors = kMaxItems / 4;
    for (const auto& [sender, ports] : pass->Mark(worker.engine(), losses, sent)) {
      for (size_t begin = 0; begin < ports.size(); begin += kMostTensors) {
        Frame frame{Kind::kDiscover, {pass->id}};
        for (size_t i = begin; i < std::min(begin + kMostTensors, ports.size()); ++i) {
          frame.numbers.insert(frame.numbers.end(), {ports[i].message, ports[i].index});
        }
        SendRequest(sender, std::move(frame), {}, completion);
      }
    }
  }

  Worker& worker;
  std::shared_ptr<ContextState> context;
  std::shared_ptr<Pass> pass;
};

// Runs the engine over this worker's subgraph, and receives and sends its gradients.
class Execution final : Boundary, Participant {
 public:
  Execution(const Participant& participant, Subgraph& subgraph, bool retains,
            const Completion& completion)
      : Participant(participant), subgraph_(subgraph), retains_(retains), completion_(completion) {}

  void Run(std::span<const Variable> losses) {
    std::vector<std::vector<Variable>> sent;
    for (const auto& [message, variables] : subgraph_.sent) {
      awaited_.emplace(message, sent.size());
      sent.emplace_back();
      for (const auto& [index, variable] : variables) sent.back().push_back(variable);
    }
    // The program's own backward functions may block, or make calls.
    worker.scheduler.MarkBlocked();
    const ContextScope scope(context->id);
    subgraph_.local->Run(losses, sent, retains_, *this);
    Finish();
  }

  // What Options::while_waiting threw, if anything.
  std::exception_ptr interruption() const { return interruption_; }

 private:
  Arrival Await() override {
    const Frame frame = NextGradients();
    const auto awaited = awaited_.extract(frame.numbers[1]);
    if (!awaited) throw Error(PLAIT_ERROR_INVALID, "a gradient came that nothing awaited");
    std::map<uint64_t, Variable> given;
    for (size_t i = 0; i < frame.tensors.size(); ++i) {
      given.emplace(frame.numbers[3 + i], worker.engine().Import(frame.tensors[i]));
    }
    Arrival arrival{awaited.mapped(), {}};
    for (const auto& [index, variable] : subgraph_.sent.at(awaited.key())) {
      arrival.gradients.push_back(std::move(given[index]));
    }
    return arrival;
  }

  // Another worker's death fails some request, and so the pass. The root's must be watched for.
  Frame NextGradients() {
    const int32_t root = CreatorOf(pass->id);
    try {
      worker.scheduler.Await(
          [&] { return pass->has_input() || context->has_ended || worker.is_lost(root); }, kNever);
    } catch (...) {
      interruption_ = std::current_exception();
      throw Error(PLAIT_ERROR_ABORTED, "the backward pass was interrupted");
    }
    if (std::optional<Frame> frame = pass->TakeGradients()) return std::move(*frame);
    if (!worker.is_lost(root)) {
      throw Error(PLAIT_ERROR_ABORTED, "the autograd context ended during its backward pass");
    }
    throw Error(PLAIT_ERROR_PEER_LOST,
                worker.NameOf(root) + " stopped, or was lost, during its backward pass");
  }

  // A message's gradients go back together.
  void Return(const Port& port, Variable gradient) override {
    if (port.message == kConstantMessage) return;
    const MessageId name(port.worker, port.message);
    returned_[name].emplace(port.index, std::move(gradient));
    if (--subgraph_.received.at(name) != 0) return;
    Frame frame{Kind::kGradient, {pass->id, port.message, retains_ ? 1U : 0U}};
    Message message;
    const auto complete = returned_.extract(name);
    for (const auto& [index, each] : complete.mapped()) {
      if (!each) continue;
      frame.numbers.push_back(index);
      message.tensors.push_back(worker.engine().Export(each));
      // Otherwise an engine that adds to one gradient in place would change another.
      message.tensors.back().shares_data = false;
    }
    SendRequest(port.worker, std::move(frame), std::move(message), completion_);
  }

  void Accumulate(const void* key, const Variable& leaf, Variable gradient) override {
    const MutexLock lock(context->gradients_mutex);
    const auto before = context->gradients.find(key);
    Variable sum = worker.engine().Add(
        leaf, before != context->gradients.end() ? before->second.gradient : nullptr,
        std::move(gradient));
    context->gradients[key] = {leaf, std::move(sum)};
  }

  // The engine may wait for other workers, so it works on a copy, without the lock.
  void Finish() {
    MutexLock lock(context->gradients_mutex);
    const Gradients before = context->gradients;
    lock.unlock();
    Gradients after = before;
    subgraph_.local->Finish(after);
    lock.lock();
    for (const auto& [key, entry] : after) {
      const auto old = before.find(key);
      if (old == before.end() || old->second.gradient != entry.gradient) {
        context->gradients[key] = entry;
      }
    }
    lock.unlock();
    const MutexLock passes_lock(context->mutex);
    context->passes.erase(pass->id);
  }

  Subgraph& subgraph_;
  const bool retains_;
  const Completion& completion_;
  std::map<uint64_t, size_t> awaited_;  // Each sent message's place in the engine's list.
  std::map<MessageId, std::map<uint64_t, Variable>> returned_;
  std::exception_ptr interruption_;
};

// Starts a wave from the root, and returns when it is over.
void RunWave(const Participant& root, const std::function<void(const Completion&)>& start) {
  const auto is_over = std::make_shared<std::atomic<bool>>(false);
  try {
    start(root.worker.OnLastRelease([is_over](Worker& worker) {
      *is_over = true;
      worker.scheduler.Wake();
    }));
    root.worker.scheduler.Await([&] { return is_over->load(); }, kNever);
  } catch (...) {
    FailEverywhere(root.worker, *root.pass,
                   {PLAIT_ERROR_ABORTED, "", "the backward pass was interrupted"});
    throw;
  }
  if (const std::optional<Failure> failure = root.pass->failure()) throw failure->ToError();
}

}  // namespace

void Backward(Worker& worker, uint64_t context, const std::vector<Variable>& losses,
              bool retain_graph) {
  static std::atomic<uint64_t> passes = 0;
  const Participant root(worker, context, MakeId(worker.self, ++passes));
  RunWave(root, [&](const Completion& completion) {
    root.Attempt([&] { root.Discover(losses, {}, completion); });
  });
  RunWave(root, [&](const Completion& completion) {
    const std::unique_ptr<Subgraph> subgraph = root.pass->Start();
    Execution execution(root, *subgraph, retain_graph, completion);
    root.Attempt([&] { execution.Run(losses); });
    if (execution.interruption()) std::rethrow_exception(execution.interruption());
  });
}

void OnDiscover(Worker& worker, const Frame& frame, const std::shared_ptr<Responder>& responder) {
  const Participant participant(worker, frame.context, frame.numbers[0]);
  const Completion completion = RespondOnCompletion(participant.pass, responder);
  participant.Attempt([&] {
    participant.Discover({}, participant.Sent(std::span(frame.numbers).subspan(1)), completion);
  });
}

void OnGradient(Worker& worker, Frame frame, const std::shared_ptr<Responder>& responder) {
  if (frame.numbers.size() != 3 + frame.tensors.size()) {
    throw Error(PLAIT_ERROR_INVALID, "a gradient is missing");
  }
  const Participant participant(worker, frame.context, frame.numbers[0]);
  const Completion completion = RespondOnCompletion(participant.pass, responder);
  const bool retains = frame.numbers[2] != 0;
  participant.Attempt([&] {
    std::shared_ptr<Subgraph> subgraph = participant.pass->Start();
    participant.pass->PutGradients(std::move(frame));
    if (!subgraph) return;
    // The job keeps its thread while it waits for gradients. A depth of its own keeps it from
    // queueing behind other passes, which could be waiting for it by way of another worker.
    worker.scheduler.Submit(ThreadPool::kSystem, participant.pass->id,
                            [participant, subgraph = std::move(subgraph), retains, completion] {
                              participant.Attempt([&] {
                                Execution(participant, *subgraph, retains, completion).Run({});
                              });
                            });
  });
}

void OnAbort(Worker& worker, const Frame& frame) {
  if (const std::shared_ptr<ContextState> context = worker.contexts.TryFind(frame.context)) {
    FailHere(worker, *FindOrAddPass(*context, frame.numbers[1]), Failure::In(frame));
  }
}

}  // namespace plait::rpc::detail
