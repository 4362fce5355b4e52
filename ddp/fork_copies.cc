#include "ddp/fork_copies.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "plait/mutex.hpp"

namespace plait::ddp {
namespace {

class ForkCopies {
 public:
  static ForkCopies& Get() {
    static ForkCopies* const self = [] {
      pthread_atfork(BeforeFork, InParent, InChild);
      return new ForkCopies;
    }();
    return *self;
  }

  void Add(void* memory, uint64_t bytes) {
    const MutexLock lock(mutex_);
    ranges_[memory] = {bytes};
  }

  void Remove(void* memory) {
    const MutexLock lock(mutex_);
    const auto node = ranges_.extract(memory);
    if (node && node.mapped().copy != MAP_FAILED) munmap(node.mapped().copy, node.mapped().bytes);
  }

 private:
  struct Range {
    uint64_t bytes = 0;
    void* copy = MAP_FAILED;
  };

  // The parent makes the copies, since it may write again before the child has run. It keeps them,
  // so that children which start together, as a DataLoader's do, share the same pages.
  static void BeforeFork() PLAIT_ACQUIRES(Get().mutex_) {
    Get().mutex_.lock();
    for (auto& [memory, range] : Get().ranges_) {
      if (range.copy == MAP_FAILED) {
        range.copy =
            mmap(nullptr, range.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      }
      if (range.copy != MAP_FAILED && std::memcmp(range.copy, memory, range.bytes) != 0) {
        std::memcpy(range.copy, memory, range.bytes);
      }
    }
  }

  static void InParent() PLAIT_RELEASES(Get().mutex_) { Get().mutex_.unlock(); }

  static void InChild() PLAIT_RELEASES(Get().mutex_) {
    for (const auto& [memory, range] : Get().ranges_) {
      const bool is_private =
          range.copy != MAP_FAILED && mremap(range.copy, range.bytes, range.bytes,
                                             MREMAP_MAYMOVE | MREMAP_FIXED, memory) != MAP_FAILED;
      // Out of memory: a write then crashes the child, and does not reach the parent.
      if (!is_private) mprotect(memory, range.bytes, PROT_READ);
    }
    Get().ranges_.clear();
    Get().mutex_.unlock();
  }

  Mutex mutex_;  // Held across a fork.
  std::map<void*, Range> ranges_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<void> CopyOnFork(std::shared_ptr<void> memory, uint64_t bytes) {
  void* const start = memory.get();
  ForkCopies::Get().Add(start, bytes);
  return {start, [owner = std::move(memory)](void* freed) mutable {
            ForkCopies::Get().Remove(freed);
            owner.reset();
          }};
}

}  // namespace plait::ddp
