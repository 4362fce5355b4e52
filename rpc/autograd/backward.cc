#include "rpc/autograd/backward.h"

#include <algorithm>
#include <utility>

#include "rpc/autograd/pass.h"
#include "rpc/replier.h"
#include "rpc/worker.h"

namespace plait::rpc::detail {
namespace {

// Held by a request and by each that it leads to. Its last copy answers the request.
using Join = std::shared_ptr<void>;

Join JoinFor(const std::shared_ptr<Pass>& pass, const std::shared_ptr<Replier>& replier) {
  return {nullptr, [pass, replier](void* /*unused*/) {
            const std::optional<Failure> failure = pass->failure();
            failure ? replier->Forward(*failure) : replier->Send(Message{});
          }};
}

std::shared_ptr<Pass> FindOrAddPass(ContextState& context, uint64_t id) {
  const std::lock_guard lock(context.mutex);
  std::shared_ptr<Pass>& pass = context.passes[id];
  if (!pass) pass = std::make_shared<Pass>(id, context.id);
  return pass;
}

// False if it had failed already.
bool FailHere(Worker& worker, Pass& pass, const Failure& failure) {
  std::shared_ptr<void> held = pass.Fail(failure);
  if (!held) return false;
  worker.scheduler.Wake();
  worker.Discard(std::move(held));
  return true;
}

void FailEverywhere(Worker& worker, Pass& pass, const Failure& failure) {
  if (!FailHere(worker, pass, failure)) return;
  Frame frame = failure.ToFrame(Kind::kAbort);
  frame.numbers.push_back(pass.id);
  frame.context = pass.context;
  worker.TellAll(frame);
}

// A pass, as one request or its root sees it. A failure of the work fails the pass everywhere.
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
      FailEverywhere(worker, *pass,
                     Failure::Of(std::current_exception()).On(worker.NameOf(worker.self)));
    }
  }

  void Ask(int32_t peer, Frame frame, Message message, const Join& join) const {
    const std::shared_ptr<Call> call = worker.NewCall(peer, "the backward pass", {});
    call->when_done.emplace_back([&worker = worker, pass = pass, join](Call& done) {
      if (done.error) FailEverywhere(worker, *pass, *done.error);
    });
    frame.context = context->id;
    worker.Ask(call, std::move(frame), std::move(message));
  }

  // `pairs` has a message and an index for each tensor.
  SentVariables Sent(std::span<const uint64_t> pairs) const {
    const std::lock_guard lock(context->mutex);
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
                const Join& join) const {
    constexpr size_t kMostTensors = kMaxItems / 4;
    for (const auto& [sender, ports] : pass->Mark(worker.engine(), losses, sent)) {
      for (size_t begin = 0; begin < ports.size(); begin += kMostTensors) {
        Frame frame{Kind::kDiscover, {pass->id}};
        for (size_t i = begin; i < std::min(begin + kMostTensors, ports.size()); ++i) {
          frame.numbers.insert(frame.numbers.end(), {ports[i].message, ports[i].index});
        }
        Ask(sender, std::move(frame), {}, join);
      }
    }
  }

  Worker& worker;
  std::shared_ptr<ContextState> context;
  std::shared_ptr<Pass> pass;
};

// Runs the engine over what was marked on this worker, and carries its gradients in and out.
class Execution final : Boundary {
 public:
  Execution(const Participant& participant, Marks& marks, bool retains, const Join& join)
      : participant_(participant),
        worker_(participant.worker),
        context_(*participant.context),
        pass_(*participant.pass),
        marks_(marks),
        retains_(retains),
        join_(join) {}

  void Run(std::span<const Variable> losses) {
    std::vector<std::vector<Variable>> sent;
    for (const auto& [message, variables] : marks_.sent) {
      awaited_.emplace(message, sent.size());
      sent.emplace_back();
      for (const auto& [index, variable] : variables) sent.back().push_back(variable);
    }
    // The program's own backward functions may block, or make calls.
    worker_.scheduler.Yield();
    const ContextScope scope(context_.id);
    marks_.local->Run(losses, sent, retains_, *this);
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
      given.emplace(frame.numbers[3 + i], worker_.engine().Import(frame.tensors[i]));
    }
    Arrival arrival{awaited.mapped(), {}};
    for (const auto& [index, variable] : marks_.sent.at(awaited.key())) {
      arrival.gradients.push_back(std::move(given[index]));
    }
    return arrival;
  }

  // A death elsewhere fails some request, and so the pass. Only the root's has nobody to notice.
  Frame NextGradients() {
    const int32_t root = CreatorOf(pass_.id);
    try {
      worker_.scheduler.Await(
          [&] { return pass_.has_news() || context_.has_ended || worker_.is_lost(root); }, kNever);
    } catch (...) {
      interruption_ = std::current_exception();
      throw Error(PLAIT_ERROR_ABORTED, "the backward pass was interrupted");
    }
    if (std::optional<Frame> frame = pass_.TakeGradients()) return std::move(*frame);
    if (!worker_.is_lost(root)) {
      throw Error(PLAIT_ERROR_ABORTED, "the autograd context ended during its backward pass");
    }
    throw Error(PLAIT_ERROR_PEER_LOST,
                worker_.NameOf(root) + " stopped, or was lost, during its backward pass");
  }

  // A message's gradients go back together.
  void Return(const Port& port, Variable gradient) override {
    if (port.message == kConstantMessage) return;
    const MessageName name(port.worker, port.message);
    returned_[name].emplace(port.index, std::move(gradient));
    if (--marks_.received.at(name) != 0) return;
    Frame frame{Kind::kGradient, {pass_.id, port.message, retains_ ? 1U : 0U}};
    Message message;
    const auto complete = returned_.extract(name);
    for (const auto& [index, each] : complete.mapped()) {
      if (!each) continue;
      frame.numbers.push_back(index);
      message.tensors.push_back(worker_.engine().Export(each));
      // Or an engine that adds to one gradient in place would change another.
      message.tensors.back().shares_data = false;
    }
    participant_.Ask(port.worker, std::move(frame), std::move(message), join_);
  }

  void Accumulate(const void* key, const Variable& leaf, Variable gradient) override {
    const std::lock_guard lock(context_.gradients_mutex);
    const auto before = context_.gradients.find(key);
    Variable sum = worker_.engine().Add(
        leaf, before != context_.gradients.end() ? before->second.gradient : nullptr,
        std::move(gradient));
    context_.gradients[key] = {leaf, std::move(sum)};
  }

  // The engine may wait for other workers, so it works on a copy, without the lock.
  void Finish() {
    std::unique_lock lock(context_.gradients_mutex);
    const Gradients before = context_.gradients;
    lock.unlock();
    Gradients after = before;
    marks_.local->Finish(after);
    lock.lock();
    for (const auto& [key, entry] : after) {
      const auto old = before.find(key);
      if (old == before.end() || old->second.gradient != entry.gradient) {
        context_.gradients[key] = entry;
      }
    }
    lock.unlock();
    const std::lock_guard passes_lock(context_.mutex);
    context_.passes.erase(pass_.id);
  }

  const Participant& participant_;
  Worker& worker_;
  ContextState& context_;
  Pass& pass_;
  Marks& marks_;
  const bool retains_;
  const Join& join_;
  std::map<uint64_t, size_t> awaited_;  // Each sent message's place in the engine's list.
  std::map<MessageName, std::map<uint64_t, Variable>> returned_;
  std::exception_ptr interruption_;
};

// Starts a wave from the root, and returns when it is over.
void RunWave(const Participant& root, const std::function<void(const Join&)>& start) {
  const auto is_over = std::make_shared<std::atomic<bool>>(false);
  try {
    start(Join(nullptr, [is_over, weak = root.worker.weak_from_this()](void* /*unused*/) {
      *is_over = true;
      if (const std::shared_ptr<Worker> alive = weak.lock()) alive->scheduler.Wake();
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
  RunWave(root, [&](const Join& join) { root.Attempt([&] { root.Discover(losses, {}, join); }); });
  RunWave(root, [&](const Join& join) {
    const std::unique_ptr<Marks> marks = root.pass->Start();
    Execution execution(root, *marks, retain_graph, join);
    root.Attempt([&] { execution.Run(losses); });
    if (execution.interruption()) std::rethrow_exception(execution.interruption());
  });
}

void OnDiscover(Worker& worker, const Frame& frame, const std::shared_ptr<Replier>& replier) {
  const Participant participant(worker, frame.context, frame.numbers[0]);
  const Join join = JoinFor(participant.pass, replier);
  participant.Attempt([&] {
    participant.Discover({}, participant.Sent(std::span(frame.numbers).subspan(1)), join);
  });
}

void OnGradient(Worker& worker, Frame frame, const std::shared_ptr<Replier>& replier) {
  if (frame.numbers.size() != 3 + frame.tensors.size()) {
    throw Error(PLAIT_ERROR_INVALID, "a gradient is missing");
  }
  const Participant participant(worker, frame.context, frame.numbers[0]);
  const Join join = JoinFor(participant.pass, replier);
  const bool retains = frame.numbers[2] != 0;
  participant.Attempt([&] {
    std::shared_ptr<Marks> marks = participant.pass->Start();
    participant.pass->PutGradients(std::move(frame));
    if (!marks) return;
    // The job keeps its thread while it waits for gradients. A depth of its own keeps it from
    // queueing behind other passes, which could be waiting for it by way of another worker.
    worker.scheduler.Submit(
        Lane::kSystem, participant.pass->id,
        [participant, marks = std::move(marks), retains, join] {
          participant.Attempt([&] { Execution(participant, *marks, retains, join).Run({}); });
        });
  });
}

void OnAbort(Worker& worker, const Frame& frame) {
  if (const std::shared_ptr<ContextState> context = worker.contexts.TryFind(frame.context)) {
    FailHere(worker, *FindOrAddPass(*context, frame.numbers[1]), Failure::In(frame));
  }
}

}  // namespace plait::rpc::detail
