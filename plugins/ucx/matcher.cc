#include "plugins/ucx/matcher.h"

#include <utility>

namespace plait::ucx {

static_assert(PLAIT_ANY_SOURCE == -1, "keys hold the source plus one");

std::optional<EarlyMessage> Matcher::Post(Transfer& receive) {
  const plait_task& task = *receive.task;
  if (std::optional<EarlyMessage> message = TakeMessage(task)) return message;
  const Key key = KeyOf(task.peer, task.channel, task.tag);
  if (spare_ && !receives_.contains(key)) {
    spare_.key() = key;
    receives_.insert(std::move(spare_)).position->second.Push(receive);
  } else {
    receives_[key].Push(receive);
  }
  receive.order = posted_++;
  if (task.peer == PLAIT_ANY_SOURCE) ++any_source_receives_;
  return std::nullopt;
}

std::optional<EarlyMessage> Matcher::TakeMessage(const plait_task& receive) {
  if (by_tag_.empty()) return std::nullopt;
  const auto tagged = by_tag_.find(KeyOf(PLAIT_ANY_SOURCE, receive.channel, receive.tag));
  if (tagged == by_tag_.end()) return std::nullopt;
  const int source =
      receive.peer != PLAIT_ANY_SOURCE ? receive.peer : tagged->second.front().source;
  const auto sourced = by_source_.find(KeyOf(source, receive.channel, receive.tag));
  if (sourced == by_source_.end()) return std::nullopt;

  EarlyMessage message = std::move(*sourced->second.front());
  tagged->second.erase(sourced->second.front());
  sourced->second.pop_front();
  if (tagged->second.empty()) by_tag_.erase(tagged);
  if (sourced->second.empty()) by_source_.erase(sourced);
  return message;
}

Transfer* Matcher::Arrive(int source, const Record& record, std::span<const std::byte> data) {
  const Key named = KeyOf(source, record.channel, record.tag);
  const Key any = KeyOf(PLAIT_ANY_SOURCE, record.channel, record.tag);
  auto oldest = receives_.find(named);
  if (const auto other = awaits_any_source() ? receives_.find(any) : receives_.end();
      other != receives_.end() &&
      (oldest == receives_.end() || other->second.front().order < oldest->second.front().order)) {
    oldest = other;
  }
  if (oldest != receives_.end()) {
    Transfer& receive = oldest->second.front();
    Remove(oldest, receive);
    return &receive;
  }
  Messages& messages = by_tag_[any];
  messages.push_back(
      {source, record, {reinterpret_cast<const char*>(data.data()), data.size(), &memory_}});
  by_source_[named].push_back(std::prev(messages.end()));
  return nullptr;
}

void Matcher::Remove(Receives::iterator entry, Transfer& receive) {
  receive.Unlink();
  if (receive.task->peer == PLAIT_ANY_SOURCE) --any_source_receives_;
  if (entry->second.empty()) spare_ = receives_.extract(entry);
}

void Matcher::Cancel(Transfer& receive) {
  const plait_task& task = *receive.task;
  Remove(receives_.find(KeyOf(task.peer, task.channel, task.tag)), receive);
}

void Matcher::TakeReceives(int source, Queue<Transfer>& taken) {
  for (auto entry = receives_.begin(); entry != receives_.end();) {
    Queue<Transfer>& queue = entry->second;
    while (SourceOf(entry->first) == source && !queue.empty()) taken.Push(queue.front());
    entry = queue.empty() ? receives_.erase(entry) : std::next(entry);
  }
}

void Matcher::TakeAllReceives(Queue<Transfer>& taken) {
  for (auto& [key, queue] : receives_) {
    while (!queue.empty()) taken.Push(queue.front());
  }
  receives_.clear();
  any_source_receives_ = 0;
}

void Matcher::DropMessages(int source) {
  std::erase_if(by_source_, [&](const auto& entry) { return SourceOf(entry.first) == source; });
  for (auto entry = by_tag_.begin(); entry != by_tag_.end();) {
    entry->second.remove_if([&](const EarlyMessage& each) { return each.source == source; });
    entry = entry->second.empty() ? by_tag_.erase(entry) : std::next(entry);
  }
}

}  // namespace plait::ucx
