#include "testing/conformance/process/usage.h"

#include <dirent.h>
#include <dlfcn.h>
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <bitset>
#include <cctype>
#include <cstdlib>
#include <fstream>

namespace plait::conformance {
namespace {

// The entries that are numbers, but for the descriptor that reads them.
std::vector<int> NumbersIn(const std::string& path) {
  std::vector<int> numbers;
  DIR* const directory = opendir(path.c_str());
  if (directory == nullptr) return numbers;
  while (const dirent* const entry = readdir(directory)) {
    if (std::isdigit(entry->d_name[0]) != 0) numbers.push_back(std::stoi(entry->d_name));
  }
  if (path.ends_with("/fd")) std::erase(numbers, dirfd(directory));
  closedir(directory);
  return numbers;
}

// The first number after `field`, in a status file of /proc.
int64_t StatusField(const std::string& process, std::string_view field) {
  std::ifstream file("/proc/" + process + "/status");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(field)) return std::stoll(line.substr(field.size()));
  }
  return 0;
}

int64_t CountChildren() {
  if (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) != 0) return 0;
  int64_t children = 0;
  for (const int process : NumbersIn("/proc")) {
    children += StatusField(std::to_string(process), "PPid:") == getpid() ? 1 : 0;
  }
  return children;
}

// Leaves out the main heap, which is counted as it is used, and address space that is only
// reserved.
void CountMappings(Usage& usage) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    ++usage.mappings;
    char* rest = nullptr;
    const uint64_t start = std::strtoull(line.c_str(), &rest, 16);
    const uint64_t end = std::strtoull(rest + 1, &rest, 16);
    if (rest[1] == 'r' && !line.ends_with("[heap]")) usage.mapped_bytes += end - start;
  }
}

}  // namespace

std::vector<int> ListDescriptors() { return NumbersIn("/proc/self/fd"); }

Usage Usage::Now() {
  Usage usage{
      .descriptors = std::ssize(ListDescriptors()),
      .threads = StatusField("self", "Threads:"),
      .children = CountChildren(),
      .pinned_bytes = 1024 * (StatusField("self", "VmLck:") + StatusField("self", "VmPin:"))};
  // A sanitizer has its own heap, and maps more and more to hold back what was freed.
  if (void* const count = dlsym(RTLD_DEFAULT, "__sanitizer_get_current_allocated_bytes")) {
    usage.heap_bytes = reinterpret_cast<size_t (*)()>(count)();
    return usage;
  }
#if __GLIBC_PREREQ(2, 33)
  const auto heap = mallinfo2();
  usage.heap_bytes = heap.uordblks + heap.hblkhd;
#else
  const auto heap = mallinfo();
  usage.heap_bytes =
      int64_t{static_cast<unsigned>(heap.uordblks)} + static_cast<unsigned>(heap.hblkhd);
#endif
  CountMappings(usage);
  return usage;
}

::testing::AssertionResult NothingLeaks(Rank& rank, const std::string& work, int periods,
                                        const Period& period) {
  constexpr auto kMeasures = std::to_array<std::pair<int64_t Usage::*, const char*>>({
      {&Usage::descriptors, "open descriptors"},
      {&Usage::threads, "threads"},
      {&Usage::children, "child processes"},
      {&Usage::mappings, "memory mappings"},
      {&Usage::heap_bytes, "bytes from malloc"},
      {&Usage::mapped_bytes, "mapped bytes"},
      {&Usage::pinned_bytes, "locked or pinned bytes"},
  });
  std::bitset<kMeasures.size()> growing;
  growing.set();
  Store store = rank.config().store->Prefix("leaks");
  std::vector<Usage> samples;
  samples.reserve(periods + 1);  // So that it does not count itself.
  samples.push_back(Usage::Now());
  for (int done = 0; done < periods; ++done) {
    const Usage least = period();
    samples.push_back(Usage::Now());
    for (size_t i = 0; i < kMeasures.size(); ++i) {
      const auto measure = kMeasures[i].first;
      const int64_t growth = samples[done + 1].*measure - samples[done].*measure;
      if (least.*measure == 0 || growth < least.*measure) growing.reset(i);
    }
    const std::string suspects = "growing ranks " + std::to_string(done);
    store.Add(suspects, growing.any() ? 1 : 0);
    rank.StoreBarrier(suspects);
    if (store.Add(suspects, 0) == 0) return ::testing::AssertionSuccess();
  }
  if (growing.none()) return ::testing::AssertionSuccess();
  auto failure = ::testing::AssertionFailure() << "a process that " << work << " leaks:";
  for (size_t i = 0; i < kMeasures.size(); ++i) {
    if (!growing[i]) continue;
    const auto& [measure, name] = kMeasures[i];
    failure << "\n  its " << name << " grew from " << samples.front().*measure << " to "
            << samples.back().*measure << ", in each of " << periods << " periods";
  }
  return failure;
}

}  // namespace plait::conformance
