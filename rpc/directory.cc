#include "rpc/directory.h"

#include <utility>

namespace plait::rpc::detail {
namespace {

// So that errors can name them, in bounded memory.
constexpr size_t kRememberedDepartures = 256;
constexpr size_t kNamesShown = 8;

}  // namespace

Directory::Directory(std::vector<std::string> names)
    : is_fixed(true), fixed_names(std::move(names)) {
  std::vector<Member> members;
  for (const std::string& name : fixed_names) {
    const auto rank = static_cast<int32_t>(members.size());
    members.push_back({rank, rank, name});
  }
  Add(members, static_cast<int32_t>(members.size()));
}

void Directory::Add(const std::vector<Member>& members, int32_t next_number) {
  const MutexLock lock(mutex_);
  for (const Member& member : members) {
    if (member.number < next_number_) continue;
    Entry& entry = entries_[member.number] = {std::make_shared<Member>(member)};
    by_id_[member.id] = by_name_[member.name] = member.number;
    if (end_) entry = {entry.member, false, end_->status(), end_->what()};
  }
  next_number_ = next_number;
}

bool Directory::MarkLost(int32_t worker, const Error& why) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(worker);
  if (found == entries_.end() || found->second.status != PLAIT_OK) return false;
  may_be_lost_ = true;
  Entry& entry = found->second;
  entry.why = entry.is_leaving ? "it has shut down" : why.what();
  entry.status = entry.is_leaving ? PLAIT_ERROR_PEER_LOST : why.status();
  if (is_fixed) return true;
  departed_.push_back(worker);
  if (departed_.size() > kRememberedDepartures) {
    Forget(departed_.front());
    departed_.pop_front();
  }
  return true;
}

void Directory::Forget(int32_t worker) {
  const std::shared_ptr<const Member> member = entries_.extract(worker).mapped().member;
  const auto erase = [worker](auto& index, const auto& key) {
    if (const auto last = index.find(key); last != index.end() && last->second == worker) {
      index.erase(last);
    }
  };
  erase(by_id_, member->id);
  erase(by_name_, member->name);
}

void Directory::MarkAllLost(const Error& why) {
  const MutexLock lock(mutex_);
  may_be_lost_ = true;
  if (!end_) end_.emplace(why.status(), why.what());
  for (auto& [number, entry] : entries_) {
    if (entry.status == PLAIT_OK) entry = {entry.member, false, why.status(), why.what()};
  }
}

void Directory::MarkLeaving(int32_t worker) {
  const MutexLock lock(mutex_);
  if (const auto found = entries_.find(worker); found != entries_.end()) {
    found->second.is_leaving = true;
  }
}

bool Directory::IsLive(int32_t worker) const {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(worker);
  return found != entries_.end() && found->second.status == PLAIT_OK;
}

Error Directory::LossOf(int32_t worker) const {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(worker);
  if (found == entries_.end()) return {PLAIT_ERROR_PEER_LOST, "it died or shut down"};
  const Entry& entry = found->second;
  const auto last = by_name_.find(entry.member->name);
  const bool is_back = last != by_name_.end() && last->second != worker;
  return {entry.status,
          entry.why + (is_back ? "; it has joined again since, without its old values" : "")};
}

std::vector<int32_t> Directory::live() const {
  const MutexLock lock(mutex_);
  std::vector<int32_t> numbers;
  for (const auto& [number, entry] : entries_) {
    if (entry.status == PLAIT_OK) numbers.push_back(number);
  }
  return numbers;
}

std::shared_ptr<const Member> Directory::Find(int32_t worker) const {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(worker);
  return found != entries_.end() ? found->second.member : nullptr;
}

std::string Directory::NameOf(int32_t worker) const {
  const std::shared_ptr<const Member> member = Find(worker);
  return member ? "worker \"" + member->name + "\"" : "a worker that has left the job";
}

void Directory::ThrowUnknown(const std::string& wanted) const {
  std::string known;
  size_t count = 0;
  for (const auto& [id, number] : by_id_) {
    const Entry& entry = entries_.at(number);
    if (!is_fixed && entry.status != PLAIT_OK) continue;
    if (++count > kNamesShown) break;
    known += (count == 1 ? " among " : ", ") + entry.member->name;
  }
  throw Error(PLAIT_ERROR_NOT_FOUND,
              "there is no worker " + wanted + known + (count > kNamesShown ? " and others" : ""));
}

int32_t Directory::NumberOf(int32_t id) const {
  if (is_fixed && id >= 0 && id < next_number_) return id;
  const MutexLock lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) ThrowUnknown(std::to_string(id));
  return found->second;
}

int32_t Directory::IdOf(std::string_view name) const {
  const MutexLock lock(mutex_);
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) ThrowUnknown("\"" + std::string(name) + "\"");
  const Entry& entry = entries_.at(found->second);
  // Its id may be another worker's by now.
  if (!is_fixed && entry.status != PLAIT_OK) {
    throw Error(PLAIT_ERROR_NOT_FOUND,
                "there is no worker \"" + std::string(name) + "\" any more: " + entry.why);
  }
  return entry.member->id;
}

std::map<int32_t, std::string> Directory::LiveNames() const {
  const MutexLock lock(mutex_);
  std::map<int32_t, std::string> names;
  for (const auto& [number, entry] : entries_) {
    if (entry.status == PLAIT_OK) names.emplace(entry.member->id, entry.member->name);
  }
  return names;
}

}  // namespace plait::rpc::detail
