// Who the workers are, and which of them are lost.
//
// The program knows a worker by its name or id. Messages know it by its number, which is never
// given twice, so a worker that comes back is not taken for its earlier life. In a job of fixed
// size, a worker's number is its id.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/error.hpp"
#include "plait/mutex.hpp"

namespace plait::rpc::detail {

constexpr size_t kLongestName = 127;

struct Member {
  int32_t number;
  int32_t id;
  std::string name;
};

// Thread-safe. It takes no other lock under its own.
class Directory {
 public:
  // For a job of fixed size, with a name for each rank.
  explicit Directory(std::vector<std::string> names);
  // For a job whose workers come and go.
  Directory() : is_fixed(false) {}

  // Adds the members that are new. All numbers so far are below `next_number`.
  void Add(const std::vector<Member>& members, int32_t next_number);
  // False if it was lost already.
  bool MarkLost(int32_t worker, const Error& why);
  // Also those that are added later.
  void MarkAllLost(const Error& why);
  // Its loss will be put down to its shutdown.
  void MarkLeaving(int32_t worker);

  bool is_lost(int32_t worker) const { return may_be_lost_ && !IsLive(worker); }
  // Why a worker is lost.
  Error LossOf(int32_t worker) const;
  std::vector<int32_t> live() const;
  int32_t next_number() const { return next_number_; }

  // Null for a worker that left before this one came, or long ago.
  std::shared_ptr<const Member> Find(int32_t worker) const;
  std::string NameOf(int32_t worker) const;
  // These two throw if there is no such worker.
  int32_t NumberOf(int32_t id) const;
  int32_t IdOf(std::string_view name) const;
  std::map<int32_t, std::string> LiveNames() const;

  const bool is_fixed;
  const std::vector<std::string> fixed_names;

 private:
  struct Entry {
    std::shared_ptr<const Member> member;
    bool is_leaving = false;
    plait_status status = PLAIT_OK;  // Of its loss.
    std::string why{};
  };

  bool IsLive(int32_t worker) const;
  void Forget(int32_t worker) PLAIT_REQUIRES(mutex_);
  [[noreturn]] void ThrowUnknown(const std::string& wanted) const PLAIT_REQUIRES(mutex_);

  std::atomic<bool> may_be_lost_ = !is_fixed;  // Spares a healthy job the lock.
  std::atomic<int32_t> next_number_ = 0;

  mutable Mutex mutex_;
  std::map<int32_t, Entry> entries_ PLAIT_GUARDED_BY(mutex_);  // By number.
  // The number of the last worker to have each.
  std::map<int32_t, int32_t> by_id_ PLAIT_GUARDED_BY(mutex_);
  std::map<std::string, int32_t, std::less<>> by_name_ PLAIT_GUARDED_BY(mutex_);
  std::deque<int32_t> departed_ PLAIT_GUARDED_BY(mutex_);
  std::optional<Error> end_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::rpc::detail
