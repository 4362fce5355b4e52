#include "testing/conformance/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <system_error>
#include <vector>

#include "plait/plait.hpp"

namespace plait::conformance {
namespace {

// Pages that are never touched cost nothing, while a new arena must fault its own in.
constexpr uint64_t kLeastArenaBytes = 48 << 20;

uint64_t PageBytes() { return sysconf(_SC_PAGESIZE); }

void SetProtection(std::byte* start, uint64_t bytes, int protection) {
  if (mprotect(start, bytes, protection) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot protect a test buffer");
  }
}

}  // namespace

// A mapping whose first page is always inaccessible.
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
    SetProtection(start, PageBytes(), PROT_NONE);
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
  std::mutex mutex;
  std::vector<std::unique_ptr<Arena>> idle;
};

GuardedPages::Pool& GuardedPages::PoolOf(bool shared) {
  static auto* const pools = new Pool[2];
  return pools[shared ? 1 : 0];
}

GuardedPages::GuardedPages(uint64_t bytes, bool shared) : pool_(PoolOf(shared)) {
  const uint64_t page = PageBytes();
  bytes = (bytes + page - 1) / page * page;
  if (const std::lock_guard lock(pool_.mutex); !pool_.idle.empty()) {
    arena_ = std::move(pool_.idle.back());
    pool_.idle.pop_back();
  }
  if (!arena_ || arena_->bytes < bytes + 2 * page) {
    arena_.reset();
    arena_ = std::make_unique<Arena>(std::max(bytes + 2 * page, kLeastArenaBytes), shared);
  }
  span_ = {arena_->start + page, bytes};
  SetProtection(span_.data() + bytes, page, PROT_NONE);
}

GuardedPages::~GuardedPages() {
  if (mprotect(span_.data(), span_.size() + PageBytes(), PROT_READ | PROT_WRITE) != 0) return;
  const std::lock_guard lock(pool_.mutex);
  pool_.idle.push_back(std::move(arena_));
}

void GuardedPages::Protect(int protection) {
  SetProtection(span_.data(), span_.size(), protection);
}

}  // namespace plait::conformance
