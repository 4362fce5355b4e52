#include "plugins/ucx/resources.h"

#include <netdb.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <array>
#include <memory>

#include "plugins/boundary/threads.h"

namespace plait::ucx {
namespace {

// More than a first worker takes.
constexpr int kSpareDescriptors = 24;
constexpr size_t kSpareMappings = 64;
constexpr size_t kSpareMappingBytes = 256 << 10;

constexpr const char* kNoPorts = "the host is out of TCP ports; widen net.ipv4.ip_local_port_range";
constexpr const char* kNoSegments = "the host is out of System V segments; raise kernel.shmmni";
constexpr const char* kNoFiles = "the host is out of file descriptors; raise fs.file-max";

std::string NoDescriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return "the process is out of file descriptors; raise `ulimit -n` from " +
         std::to_string(limit.rlim_cur);
}

[[noreturn]] void FailForDescriptors() {
  throw Error(PLAIT_ERROR_LIMIT, errno == ENFILE ? kNoFiles : NoDescriptors());
}

// Neighbors with different permissions are separate mappings.
void RequireMappings() {
  constexpr size_t kBytes = kSpareMappings * kSpareMappingBytes;
  void* const start = mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw Error(PLAIT_ERROR_LIMIT, kNoMappings);
  bool fits = true;
  for (size_t at = 0; fits && at < kBytes; at += 2 * kSpareMappingBytes) {
    fits = mprotect(static_cast<char*>(start) + at, kSpareMappingBytes, PROT_READ) == 0;
  }
  munmap(start, kBytes);
  if (!fits) throw Error(PLAIT_ERROR_LIMIT, kNoMappings);
}

}  // namespace

std::vector<int> RequireRoom() {
  RequireMappings();
  std::array<plugin::File, kSpareDescriptors> held;
  std::vector<int> numbers;
  for (plugin::File& file : held) {
    file = plugin::File(eventfd(0, EFD_CLOEXEC));
    if (!file) FailForDescriptors();
    numbers.push_back(file.get());
  }
  return numbers;
}

void RequireThread() {
  int64_t id = 0;
  try {
    const plugin::WithoutSignals without_signals;
    std::thread([&] { id = syscall(SYS_gettid); }).join();
  } catch (const std::system_error&) {
    throw Error(PLAIT_ERROR_LIMIT,
                "UCX cannot start a thread; raise `ulimit -u`, or the cgroup's pids.max");
  }
  // A joined thread counts toward the limit for a moment more, or until a debugger lets it go.
  for (int waits = 0; waits < 1000 && syscall(SYS_tgkill, getpid(), id, 0) == 0; ++waits) {
    usleep(100);
  }
}

plugin::File ReservePort(const std::string& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), nullptr, &hints, &found) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  plugin::File holder(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!holder) FailForDescriptors();
  if (bind(holder.get(), found->ai_addr, found->ai_addrlen) != 0 && errno == EADDRINUSE) {
    throw Error(PLAIT_ERROR_LIMIT, kNoPorts);
  }
  return holder;
}

std::optional<std::string> ShortageIn(std::string_view message) {
  const auto has = [&](std::string_view text) { return message.find(text) != message.npos; };
  const auto has_error = [&](int error) { return has(std::generic_category().message(error)); };
  if (has_error(ENFILE)) return kNoFiles;
  if (has_error(EMFILE) || has("ulimit -n")) return NoDescriptors();
  if (has("connect(") && has_error(EADDRNOTAVAIL)) return kNoPorts;
  if (has("shmget(") && has_error(ENOSPC)) return kNoSegments;
  if (has("ulimit -l")) return "the process cannot pin enough memory; raise `ulimit -l`";
  if (has_error(ENOMEM) || has("Out of memory")) return kNoMappings;
  return std::nullopt;
}

}  // namespace plait::ucx
