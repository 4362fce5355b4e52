#include "rpc/autograd/contexts.h"

#include <utility>

#include "rpc/worker.h"

namespace plait::rpc::detail {

uint64_t Contexts::Create() {
  const MutexLock lock(mutex_);
  const uint64_t id = MakeId(worker_.self, ++created_);
  live_.emplace(id, Entry{std::make_shared<ContextState>(id)});
  Snapshot& own = snapshots_[worker_.self];
  own.next = id + 1;
  own.live.insert(id);
  return id;
}

void Contexts::Release(uint64_t id) {
  MutexLock lock(mutex_);
  Snapshot& own = snapshots_[worker_.self];
  own.live.erase(id);
  ++own.version;
  const bool to_all = id <= MakeId(worker_.self, created_at_change_);
  lock.unlock();
  Apply(worker_.self, to_all);
}

void Contexts::Apply(int32_t creator, bool to_all) {
  MutexLock lock(mutex_);
  const Snapshot& snapshot = snapshots_[creator];
  std::vector<std::shared_ptr<ContextState>> ended;
  std::set<int32_t> receivers;
  for (auto each = live_.lower_bound(MakeId(creator, 0));
       each != live_.end() && CreatorOf(each->first) == creator;) {
    const auto entry = each++;
    if (!snapshot.Ends(entry->first)) continue;
    entry->second.state->has_ended = true;
    receivers.merge(entry->second.receivers);
    ended.push_back(std::move(live_.extract(entry).mapped().state));
  }
  Frame frame{Kind::kRelease, {snapshot.version, snapshot.next}};
  frame.numbers.insert(frame.numbers.end(), snapshot.live.begin(), snapshot.live.end());
  lock.unlock();
  if (to_all) worker_.SendToAll(frame);
  for (const int32_t peer : receivers) {
    const bool knows =
        to_all || peer == creator || peer == worker_.self || worker_.is_lost(creator);
    if (!knows) worker_.SendOneWay(peer, frame);
  }
  if (ended.empty()) return;
  // A backward pass may be waiting in one of them.
  worker_.scheduler.Wake();
  worker_.DestroyOffPoller(std::make_shared<decltype(ended)>(std::move(ended)));
}

void Contexts::OnRelease(const std::vector<uint64_t>& numbers) {
  const int32_t creator = CreatorOf(numbers[1]);
  if (worker_.is_lost(creator)) return;
  MutexLock lock(mutex_);
  Snapshot& known = snapshots_[creator];
  if (creator == worker_.self || numbers[0] <= known.version) return;
  known = {numbers[0], numbers[1], {numbers.begin() + 2, numbers.end()}};
  lock.unlock();
  Apply(creator, false);
}

void Contexts::OnPeerLost(int32_t peer) {
  if (peer == worker_.self) return;
  MutexLock lock(mutex_);
  snapshots_[peer] = {UINT64_MAX, UINT64_MAX};
  lock.unlock();
  Apply(peer, false);
  lock.lock();
  snapshots_.erase(peer);
}

void Contexts::OnChange() {
  MutexLock lock(mutex_);
  created_at_change_ = created_;
  const bool has_created_any = created_ != 0;
  lock.unlock();
  if (has_created_any) Apply(worker_.self, true);
}

std::shared_ptr<ContextState> Contexts::TryFind(uint64_t id) const {
  const MutexLock lock(mutex_);
  const auto found = live_.find(id);
  return found != live_.end() ? found->second.state : nullptr;
}

std::shared_ptr<ContextState> Contexts::Find(uint64_t id) const {
  if (std::shared_ptr<ContextState> context = TryFind(id)) return context;
  throw Error(PLAIT_ERROR_NOT_FOUND, "autograd context " + std::to_string(id) +
                                         " has ended, or never reached " +
                                         worker_.NameOf(worker_.self));
}

void Contexts::OnSend(int32_t receiver, Frame& frame) {
  if (frame.context == 0) return;
  MutexLock lock(mutex_);
  const auto found = live_.find(frame.context);
  if (found == live_.end()) {
    frame.context = 0;
    return;
  }
  const std::shared_ptr<ContextState> context = found->second.state;
  found->second.receivers.insert(receiver);
  lock.unlock();

  std::vector<Variable> variables;
  for (const Tensor& tensor : frame.tensors) {
    if (tensor.variable) frame.tracked.push_back(variables.size());
    variables.push_back(tensor.variable ? worker_.engine().Send(tensor.variable) : nullptr);
  }
  frame.message = kConstantMessage;
  if (frame.tracked.empty() || frame.is_constant != 0) return;
  const MutexLock recording(context->mutex);
  frame.message = ++context->next_number;
  context->sent.emplace(frame.message, std::move(variables));
}

void Contexts::OnReceive(int32_t sender, Frame& frame) {
  if (frame.context == 0) return;
  MutexLock lock(mutex_);
  const int32_t creator = CreatorOf(frame.context);
  if (worker_.is_lost(creator) || snapshots_[creator].Ends(frame.context)) {
    frame.context = 0;
    return;
  }
  if (!live_.contains(frame.context)) {
    live_.emplace(frame.context, Entry{std::make_shared<ContextState>(frame.context)});
  }
  lock.unlock();
  for (const uint64_t index : frame.tracked) {
    Tensor& tensor = frame.tensors[index];
    tensor.variable =
        worker_.engine().Receive(tensor, {sender, frame.context, frame.message, index});
  }
}

void Contexts::Clear() {
  MutexLock lock(mutex_);
  const auto released = std::exchange(live_, {});
  lock.unlock();
}

uint64_t Contexts::count() const {
  const MutexLock lock(mutex_);
  return live_.size();
}

}  // namespace plait::rpc::detail
