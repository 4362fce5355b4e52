#include "testing/conformance/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <system_error>

#include "plait/mutex.hpp"
#include "plait/plait.hpp"

namespace plait::conformance {
namespace {

constexpr uint64_t kSmallArenaBytes = 1 << 20;
// Pages that are never touched cost nothing, while a new arena must fault its own in.
constexpr uint64_t kLeastLargeArenaBytes = 48 << 20;
// A freed small arena stays inaccessible while this many others are used, to catch late accesses.
// Holding large ones back would take too much memory.
constexpr size_t kRestingArenas = 4;

uint64_t PageBytes() { return sysconf(_SC_PAGESIZE); }

void SetProtection(std::byte* start, uint64_t bytes, int protection) {
  if (mprotect(start, bytes, protection) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot protect a test buffer");
  }
}

}  // namespace

// A mapping that is inaccessible, except for the span of its current user.
struct GuardedPages::Arena {
  Arena(uint64_t bytes, bool shared) : bytes(bytes), shared(shared) {
    void* memory = nullptr;
    if (shared) {
      Check(plait_alloc(bytes, &memory));
    } else {
      memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (memory == MAP_FAILED) throw std::bad_alloc();
      madvise(memory, bytes, MADV_HUGEPAGE);  // Fewer faults, where the system allows it.
    }
    start = static_cast<std::byte*>(memory);
    SetProtection(start, bytes, PROT_NONE);
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { shared ? plait_free(start) : munmap(start, bytes); }

  std::byte* start;
  uint64_t bytes;
  bool shared;
};

// Arenas are kept, or faulting fresh pages in would take most of the suite's time.
struct GuardedPages::Pool {
  Mutex mutex;
  std::deque<std::unique_ptr<Arena>> idle PLAIT_GUARDED_BY(mutex);
};

GuardedPages::GuardedPages(uint64_t bytes, bool shared) {
  static auto* const pools = new Pool[4];
  const uint64_t page = PageBytes();
  bytes = (bytes + page - 1) / page * page;
  const uint64_t needed = bytes + 2 * page;
  const bool small = needed <= kSmallArenaBytes;
  pool_ = &pools[(shared ? 2 : 0) + (small ? 1 : 0)];
  if (const MutexLock lock(pool_->mutex); pool_->idle.size() > (small ? kRestingArenas : 0)) {
    arena_ = std::move(pool_->idle.front());
    pool_->idle.pop_front();
  }
  if (!arena_ || arena_->bytes < needed) {
    arena_.reset();
    arena_ = std::make_unique<Arena>(
        small ? kSmallArenaBytes : std::max(needed, kLeastLargeArenaBytes), shared);
  }
  span_ = {arena_->start + page, bytes};
  Protect(PROT_READ | PROT_WRITE);
}

GuardedPages::~GuardedPages() {
  if (mprotect(span_.data(), span_.size(), PROT_NONE) != 0) return;
  const MutexLock lock(pool_->mutex);
  pool_->idle.push_back(std::move(arena_));
}

void GuardedPages::Protect(int protection) {
  SetProtection(span_.data(), span_.size(), protection);
}

}  // namespace plait::conformance
