#include "testing/conformance/process/usage.h"

#include <dirent.h>
#include <dlfcn.h>
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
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
  const auto heap = mallinfo2();
  usage.heap_bytes = heap.uordblks + heap.hblkhd;
  CountMappings(usage);
  return usage;
}

LeakCheck::LeakCheck() {
  samples_.reserve(16);  // So that it does not count itself.
  EndPeriod({});
}

::testing::AssertionResult LeakCheck::NothingLeaked(const std::string& work) const {
  constexpr auto kMeasures = std::to_array<std::pair<int64_t Usage::*, const char*>>({
      {&Usage::descriptors, "open descriptors"},
      {&Usage::threads, "threads"},
      {&Usage::children, "child processes"},
      {&Usage::mappings, "memory mappings"},
      {&Usage::heap_bytes, "bytes from malloc"},
      {&Usage::mapped_bytes, "mapped bytes"},
      {&Usage::pinned_bytes, "locked or pinned bytes"},
  });
  std::string leaks;
  for (const auto& [measure, name] : kMeasures) {
    std::string values = std::to_string(samples_[0].usage.*measure);
    bool grew = true;
    for (size_t i = 1; i < samples_.size(); ++i) {
      const int64_t growth = samples_[i].usage.*measure - samples_[i - 1].usage.*measure;
      grew = grew && samples_[i].least.*measure != 0 && growth >= samples_[i].least.*measure;
      values += " to " + std::to_string(samples_[i].usage.*measure);
    }
    if (grew) leaks.append("\n  its ").append(name).append(" grew from ").append(values);
  }
  if (leaks.empty()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "the process leaks over " << work << ":" << leaks;
}

}  // namespace plait::conformance
