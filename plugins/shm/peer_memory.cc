#include "plugins/shm/peer_memory.h"

#include <pthread.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <bit>
#include <bitset>
#include <list>
#include <map>

#include "plait/mutex.hpp"

namespace plait::shm {

// Another process's plait_alloc memory. All groups share one of these for each peer, and one cache
// of mappings, or a program with many groups would run out of descriptors and of mappings.
struct PeerHeap {
  explicit PeerHeap(File own_file) : file(std::move(own_file)) {}
  ~PeerHeap();

  File file;
};

namespace {

// Linux allows a process 65,530 mappings, and 64 ranks of a large model have more buckets than
// that. So one mapping covers a window of a peer's heap. Windows double in size up to the largest,
// which keeps a small heap's address space small. An allocation that crosses a window's end is
// mapped alone, and each window has at most one of those.
constexpr uint64_t kSmallestWindow = 2 * kMiB;
constexpr uint64_t kLargestWindow = 1024 * kMiB;
constexpr uint64_t kBytesPerPageTable = 2 * kMiB;

struct Range {
  auto operator<=>(const Range&) const = default;

  uint64_t offset;
  uint64_t bytes;
};

Range RangeToMap(const Location& location) {
  const uint64_t offset = location.allocation_offset;
  const uint64_t window = std::clamp(std::bit_floor(offset), kSmallestWindow, kLargestWindow);
  const uint64_t start = offset / window * window;
  if (offset + location.allocation_bytes <= start + window) return {start, window};
  return {offset, location.allocation_bytes};
}

// A peer does not say when it frees an allocation, so a mapping stays until it is the least
// recently used. That is harmless: a freed allocation holds no pages, and its offset is never used
// again.
struct Cache {
  static constexpr size_t kMaxMappings = 8192;
  using Key = std::pair<const PeerHeap*, Range>;
  struct Entry {
    // Notes that some bytes of it are in use, and returns by how much `used_bytes` grew.
    uint64_t Use(uint64_t start, uint64_t bytes) {
      const uint64_t before = used_bytes;
      if (bytes == mapping->bytes()) return (used_bytes = bytes) - before;
      for (uint64_t table = start / kBytesPerPageTable; table * kBytesPerPageTable < start + bytes;
           ++table) {
        if (!tables[table]) used_bytes += kBytesPerPageTable;
        tables[table] = true;
      }
      return used_bytes - before;
    }

    Key key;
    std::shared_ptr<Mapping> mapping;
    std::bitset<kLargestWindow / kBytesPerPageTable> tables{};
    uint64_t used_bytes = 0;
  };
  using Recent = std::list<Entry>;

  void Evict(Recent::iterator entry) PLAIT_REQUIRES(mutex) {
    bytes -= entry->used_bytes;
    index.erase(entry->key);
    recent.erase(entry);
  }

  Cache* inherited = nullptr;  // The parent's, after a fork, kept in a leak checker's reach.
  // What is used beyond the machine's memory must have been freed, and still costs page tables.
  const uint64_t max_bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  Mutex mutex;
  std::map<std::pair<dev_t, ino_t>, std::weak_ptr<const PeerHeap>> heaps PLAIT_GUARDED_BY(mutex);
  Recent recent PLAIT_GUARDED_BY(mutex);
  std::map<Key, Recent::iterator> index PLAIT_GUARDED_BY(mutex);
  uint64_t bytes PLAIT_GUARDED_BY(mutex) = 0;
};

// Never destroyed, since a group may outlive static objects. A forked child has none of the
// mappings.
Cache& GetCache() {
  static Cache* cache = [] {
    pthread_atfork(nullptr, nullptr, [] { cache = new Cache{cache}; });
    return new Cache;
  }();
  return *cache;
}

std::shared_ptr<const PeerHeap> ShareHeap(File file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) FailWithErrno("cannot identify a peer's heap");
  Cache& cache = GetCache();
  const MutexLock lock(cache.mutex);
  std::erase_if(cache.heaps, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const PeerHeap>& known = cache.heaps[{status.st_dev, status.st_ino}];
  std::shared_ptr<const PeerHeap> shared = known.lock();
  if (!shared) known = shared = std::make_shared<const PeerHeap>(std::move(file));
  return shared;
}

iovec Remote(uint64_t address, uint64_t bytes) { return {std::bit_cast<void*>(address), bytes}; }

}  // namespace

Location Locate(const void* buffer, uint64_t bytes) {
  plait_heap_range range{sizeof(plait_heap_range)};
  if (buffer == nullptr || heap->locate(buffer, bytes, &range) == 0) return {};
  return {range.offset, range.bytes,
          reinterpret_cast<uintptr_t>(buffer) - reinterpret_cast<uintptr_t>(range.start)};
}

PeerHeap::~PeerHeap() {
  Cache& cache = GetCache();
  const MutexLock lock(cache.mutex);
  for (auto entry = cache.index.lower_bound({this, {}});
       entry != cache.index.end() && entry->first.first == this;) {
    cache.Evict((entry++)->second);
  }
}

PeerMemory::PeerMemory(std::vector<Contact> contacts, std::vector<File> heaps, bool use_cma)
    : contacts_(std::move(contacts)),
      access_(contacts_.size(), use_cma ? Access::kUnknown : Access::kDenied) {
  for (File& file : heaps) heaps_.push_back(ShareHeap(std::move(file)));
}

MappedBuffer PeerMemory::Map(int rank, const Location& location) const {
  if (location.allocation_bytes == 0) return nullptr;
  const PeerHeap& peer = *heaps_[rank];
  const Range range = RangeToMap(location);
  const Cache::Key key(&peer, range);
  Cache& cache = GetCache();
  const MutexLock lock(cache.mutex);
  if (const auto found = cache.index.find(key); found != cache.index.end()) {
    cache.recent.splice(cache.recent.begin(), cache.recent, found->second);
  } else {
    while (cache.recent.size() >= Cache::kMaxMappings || cache.bytes > cache.max_bytes) {
      cache.Evict(std::prev(cache.recent.end()));
    }
    cache.recent.push_front({key, std::make_shared<Mapping>(peer.file, range.offset, range.bytes)});
    cache.index[key] = cache.recent.begin();
  }
  Cache::Entry& entry = cache.recent.front();
  const uint64_t start = location.allocation_offset - range.offset;
  cache.bytes += entry.Use(start, location.allocation_bytes);
  return {entry.mapping, entry.mapping->start() + start + location.start};
}

bool PeerMemory::CanRead(int rank) {
  if (access_[rank] == Access::kUnknown) {
    access_[rank] = Read(rank, 0, nullptr, 0) ? Access::kAllowed : Access::kDenied;
  }
  return access_[rank] == Access::kAllowed;
}

// Reads the peer's token too, since its process id may have been reused, or belong to another
// PID namespace.
bool PeerMemory::Read(int rank, uint64_t address, void* to, uint64_t bytes) const {
  const Contact& peer = contacts_[rank];
  uint64_t token = 0;
  const std::array<iovec, 2> local{{{&token, sizeof(token)}, {to, bytes}}};
  const std::array remote{Remote(peer.token_address, sizeof(token)), Remote(address, bytes)};
  return process_vm_readv(static_cast<pid_t>(peer.pid), local.data(), local.size(), remote.data(),
                          remote.size(), 0) == static_cast<ssize_t>(sizeof(token) + bytes) &&
         token == peer.token;
}

}  // namespace plait::shm
