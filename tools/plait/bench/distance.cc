#include "tools/plait/bench/distance.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <random>
#include <stdexcept>
#include <string>

namespace plait::bench {

std::shared_ptr<void> MapOnAllRanks(Library& library, uint64_t bytes) {
  const auto token = static_cast<uint64_t>(library.Max(std::random_device()()));
  const std::string path = "/dev/shm/plait-bench-" + std::to_string(token);
  const bool creates = library.rank() == 0;
  int file = creates ? open(path.c_str(), O_RDWR | O_CLOEXEC | O_CREAT | O_EXCL, 0600) : -1;
  const bool created = file >= 0;
  const bool unsized = created && ftruncate(file, static_cast<off_t>(bytes)) != 0;
  void* memory = MAP_FAILED;
  if (library.Max(unsized ? 1 : 0) == 0) {
    if (!creates) file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  if (file >= 0) close(file);
  const bool failed = library.Max(memory == MAP_FAILED ? 1 : 0) != 0;
  if (created) unlink(path.c_str());
  std::shared_ptr<void> mapping(memory, [bytes](void* start) {
    if (start != MAP_FAILED) munmap(start, bytes);
  });
  if (failed) throw std::runtime_error("the ranks cannot share /dev/shm; run them on one host");
  return mapping;
}

Distance::Distance(Library& library)
    : library_(library),
      line_(std::static_pointer_cast<std::atomic<uint64_t>>(MapOnAllRanks(library, 4096))) {}

double Distance::Measure() {
  constexpr int kRoundTrips = 32;
  const int last = library_.size() - 1;
  std::array<double, 5> nanoseconds{};
  if (last > 0 && (library_.rank() == 0 || library_.rank() == last)) {
    Bounce(1);
    for (double& each : nanoseconds) {
      const auto start = std::chrono::steady_clock::now();
      Bounce(kRoundTrips);
      const std::chrono::duration<double, std::nano> spent =
          std::chrono::steady_clock::now() - start;
      each = spent.count() / (2 * kRoundTrips);
    }
  }
  std::ranges::sort(nanoseconds);
  return library_.Max(nanoseconds[nanoseconds.size() / 2]);
}

// Rank 0 makes the count odd, and the last rank makes it even.
void Distance::Bounce(int round_trips) {
  for (int trip = 0; trip < round_trips; ++trip, count_ += 2) {
    const uint64_t turn = count_ + (library_.rank() == 0 ? 0 : 1);
    for (int polls = 0; line_->load(std::memory_order_acquire) != turn; ++polls) {
      if (polls > 10000) sched_yield();  // The ranks may share a core.
    }
    line_->store(turn + 1, std::memory_order_release);
  }
}

}  // namespace plait::bench
