#include "ddp/fork_copies.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

namespace plait::ddp {
namespace {

class ForkCopies {
 public:
  static ForkCopies& Get() {
    static ForkCopies* const self = [] {
      pthread_atfork([] { Get().BeforeFork(); }, [] { Get().mutex_.unlock(); },
                     [] { Get().InChild(); });
      return new ForkCopies;
    }();
    return *self;
  }

  void Add(void* memory, uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    ranges_[memory] = {bytes};
  }

  void Remove(void* memory) {
    const std::lock_guard lock(mutex_);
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
  void BeforeFork() {
    mutex_.lock();
    for (auto& [memory, range] : ranges_) {
      if (range.copy == MAP_FAILED) {
        range.copy =
            mmap(nullptr, range.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      }
      if (range.copy != MAP_FAILED && std::memcmp(range.copy, memory, range.bytes) != 0) {
        std::memcpy(range.copy, memory, range.bytes);
      }
    }
  }

  void InChild() {
    for (const auto& [memory, range] : ranges_) {
      const bool is_private =
          range.copy != MAP_FAILED && mremap(range.copy, range.bytes, range.bytes,
                                             MREMAP_MAYMOVE | MREMAP_FIXED, memory) != MAP_FAILED;
      // Out of memory. A write then ends the child, and still spares the parent.
      if (!is_private) mprotect(memory, range.bytes, PROT_READ);
    }
    ranges_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::map<void*, Range> ranges_;  // Guarded by mutex_, which is held across a fork.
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
