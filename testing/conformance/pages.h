// Host memory between two pages that may not be accessed, so that even a read of them faults.
// Once it is released it is inaccessible too, for a while, so that a late use of it faults.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace plait::conformance {

class GuardedPages {
 public:
  // The fewest whole pages that hold `bytes`. Shared ones are from plait_alloc.
  GuardedPages(uint64_t bytes, bool shared);
  GuardedPages(const GuardedPages&) = delete;
  GuardedPages& operator=(const GuardedPages&) = delete;
  ~GuardedPages();

  std::span<std::byte> span() const { return span_; }
  void Protect(int protection);

 private:
  struct Arena;
  struct Pool;

  Pool* pool_;
  std::unique_ptr<Arena> arena_;
  std::span<std::byte> span_;
};

}  // namespace plait::conformance
