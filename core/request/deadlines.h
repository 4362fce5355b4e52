// The pending requests, as a binary heap with the earliest deadline on top.
#pragma once

#include <utility>
#include <vector>

#include "core/request/request.h"

namespace plait::core {

class Deadlines {
 public:
  Deadlines() { Reserve(1); }

  Time next() const { return heap_.empty() ? kNever : heap_.front().deadline; }
  Request& front() const { return *heap_.front().request; }
  static bool Has(const Request& request) { return request.deadline_index != Request::kNoDeadline; }

  // So that Add cannot fail.
  void Reserve(size_t count) {
    if (count > heap_.capacity()) heap_.reserve(2 * count);
  }
  void Add(Request& request, Time deadline) {
    heap_.emplace_back();
    Place({deadline, &request}, heap_.size() - 1);
  }
  void Remove(Request& request) {
    if (!Has(request)) return;
    const size_t hole = std::exchange(request.deadline_index, Request::kNoDeadline);
    const Entry last = heap_.back();
    heap_.pop_back();
    if (hole != heap_.size()) Place(last, hole);
  }

 private:
  struct Entry {
    Time deadline;
    Request* request;
  };

  // Moves the hole up or down to where the entry belongs.
  void Place(Entry entry, size_t hole) {
    for (; hole > 0 && entry.deadline < heap_[(hole - 1) / 2].deadline; hole = (hole - 1) / 2) {
      Set(hole, heap_[(hole - 1) / 2]);
    }
    for (size_t child = 2 * hole + 1; child < heap_.size(); child = 2 * hole + 1) {
      if (child + 1 < heap_.size() && heap_[child + 1].deadline < heap_[child].deadline) ++child;
      if (entry.deadline <= heap_[child].deadline) break;
      Set(std::exchange(hole, child), heap_[child]);
    }
    Set(hole, entry);
  }
  void Set(size_t index, Entry entry) {
    heap_[index] = entry;
    entry.request->deadline_index = index;
  }

  std::vector<Entry> heap_;
};

}  // namespace plait::core
