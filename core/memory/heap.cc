#include "core/memory/heap.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <atomic>
#include <map>

#include "core/abi/sized.h"
#include "core/os/descriptor.h"
#include "plait/mutex.hpp"

namespace plait::core {
namespace {

// Frees a mapped range's pages, even where a peer still maps them. False if the system cannot.
bool PunchHole(int file, void* start, uint64_t offset, uint64_t bytes) {
  return fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                   static_cast<off_t>(bytes)) == 0 ||
         madvise(start, bytes, MADV_REMOVE) == 0;
}

class Heap {
 public:
  static Heap& Get() {
    static Heap* const heap = [] {
      auto* const made = new Heap;
      pthread_atfork([]() PLAIT_ACQUIRES(Get().mutex_) { Get().mutex_.lock(); },
                     []() PLAIT_RELEASES(Get().mutex_) { Get().mutex_.unlock(); },
                     []() PLAIT_RELEASES(Get().mutex_) { Get().ResetInChild(); });
      return made;
    }();
    return *heap;
  }

  int descriptor() {
    const MutexLock lock(mutex_);
    return File();
  }

  void* Allocate(uint64_t requested) {
    // The file is sparse, so without this an absurd size would succeed and kill the process later.
    struct sysinfo system{};
    sysinfo(&system);
    const uint64_t memory = (uint64_t{system.totalram} + system.totalswap) * system.mem_unit;
    if (requested > memory) {
      Fail(PLAIT_ERROR_LIMIT, "cannot allocate ", requested, " bytes: this machine has ", memory);
    }
    const uint64_t page = sysconf(_SC_PAGESIZE);
    const uint64_t bytes = (requested + page - 1) / page * page;

    const MutexLock lock(mutex_);
    rlimit limit{};
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && end_ + bytes > limit.rlim_cur) {
      Fail(PLAIT_ERROR_LIMIT, "cannot allocate ", requested, " shared bytes; raise `ulimit -f`");
    }
    void* start = MAP_FAILED;
    if (File() >= 0 && ftruncate(file_, static_cast<off_t>(end_ + bytes)) == 0) {
      start =
          mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, static_cast<off_t>(end_));
    }
    // Where no hole can be punched, as on gVisor, the file would keep the pages for good. The
    // allocation is then a mapping of its own, which peers cannot map, and so shm stages it.
    const bool in_file = start == MAP_FAILED || PunchHole(file_, start, end_, page);
    if (!in_file) {
      munmap(start, bytes);
      start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    }
    if (start == MAP_FAILED) FailWithErrno("cannot allocate ", requested, " shared bytes");
    try {
      ranges_[reinterpret_cast<uintptr_t>(start)] = {end_, bytes, in_file};
    } catch (...) {
      munmap(start, bytes);
      throw;
    }
    if (in_file) end_ += bytes;
    used_.store(true, std::memory_order_relaxed);
    return start;
  }

  void Free(void* memory) {
    const MutexLock lock(mutex_);
    const auto node = ranges_.extract(reinterpret_cast<uintptr_t>(memory));
    if (node.empty()) {
      Fail(PLAIT_ERROR_INVALID, "0x", Hex(reinterpret_cast<uintptr_t>(memory)),
           " did not come from plait_alloc, or is already freed");
    }
    const Range& range = node.mapped();
    if (range.in_file) PunchHole(file_, memory, range.offset, range.bytes);
    munmap(memory, range.bytes);
  }

  bool Locate(const void* memory, uint64_t bytes, plait_heap_range& found) {
    if (!used_.load(std::memory_order_relaxed)) return false;
    const auto address = reinterpret_cast<uintptr_t>(memory);
    const MutexLock lock(mutex_);
    const auto after = ranges_.upper_bound(address);
    if (after == ranges_.begin()) return false;
    const auto& [start, range] = *std::prev(after);
    if (!range.in_file || address + bytes > start + range.bytes) return false;
    found.start = static_cast<const char*>(memory) - (address - start);
    found.offset = range.offset;
    found.bytes = range.bytes;
    return true;
  }

 private:
  struct Range {
    uint64_t offset;
    uint64_t bytes;
    bool in_file;  // False too after a fork: the file is the parent's, and the parent's to release.
  };

  int File() PLAIT_REQUIRES(mutex_) {
    if (file_ < 0) file_ = memfd_create("plait-heap", MFD_CLOEXEC);
    return file_;
  }

  void ResetInChild() PLAIT_RELEASES(mutex_) {
    if (file_ >= 0) close(file_);
    file_ = -1;
    end_ = 0;
    for (auto& [start, range] : ranges_) range.in_file = false;
    mutex_.unlock();
  }

  Mutex mutex_;
  std::atomic<bool> used_ = false;  // Spares Locate the lock in programs with no plait_alloc.
  int file_ PLAIT_GUARDED_BY(mutex_) = -1;
  // Only grows, so that a peer which writes late, after a failure, cannot reach a new allocation.
  uint64_t end_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::map<uintptr_t, Range> ranges_ PLAIT_GUARDED_BY(mutex_);
};

int32_t HeapDescriptor() { return Heap::Get().descriptor(); }

int32_t HeapLocate(const void* memory, uint64_t bytes, plait_heap_range* range) {
  plait_heap_range found{};
  if (!Heap::Get().Locate(memory, bytes, found)) return 0;
  WriteSized(found, range);
  return 1;
}

}  // namespace

void* HeapAllocate(uint64_t bytes) { return bytes == 0 ? nullptr : Heap::Get().Allocate(bytes); }

void HeapFree(void* memory) {
  if (memory != nullptr) Heap::Get().Free(memory);
}

const plait_shared_heap kSharedHeap = {sizeof(plait_shared_heap), 0, HeapDescriptor, HeapLocate};

}  // namespace plait::core
