#include "core/os/cpu_quota.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>

#include "core/text/text.h"

namespace plait::core {
namespace {

// The start of a file of the kernel's. Empty if there is none.
class KernelFile {
 public:
  explicit KernelFile(const char* path) {
    const int file = open(path, O_RDONLY | O_CLOEXEC);  // A Descriptor would allocate.
    if (file < 0) return;
    length_ = std::max<ssize_t>(0, read(file, text_.data(), text_.size()));
    close(file);
  }

  std::string_view text() const { return {text_.data(), length_}; }
  // The number that follows the `count`th `mark`, or 0.
  int64_t NumberAfter(std::string_view mark, int count = 1) const {
    std::string_view rest = text();
    for (; count > 0; --count) {
      const size_t at = rest.find(mark);
      if (at == std::string_view::npos) return 0;
      rest.remove_prefix(at + mark.size());
    }
    int64_t number = 0;
    std::from_chars(rest.begin(), rest.end(), number);
    return number;
  }

 private:
  std::array<char, 4096> text_{};
  size_t length_ = 0;
};

}  // namespace

// A container may see its own cgroup as the root, under the host's name for it. So this tries every
// directory up to the root, which also finds the quotas of parents.
CpuQuota::CpuQuota(const std::string& root) {
  const KernelFile membership((root + "/proc/self/cgroup").c_str());
  for (const std::string& line : Split(membership.text(), '\n')) {
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && std::ranges::count(Split(controllers, ','), "cpu") == 0) continue;
    const std::string mount =
        root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    const std::string path = line.substr(second + 1);
    if (path != "/") AddGroup(mount + path);
    for (size_t slash = 0; (slash = path.find('/', slash)) != std::string::npos; ++slash) {
      AddGroup(mount + path.substr(0, slash));
    }
  }
}

// With no quota, version 2 writes "max" and version 1 writes -1.
void CpuQuota::AddGroup(const std::string& directory) {
  const auto file = [&](const char* name) { return KernelFile((directory + name).c_str()); };
  const KernelFile limit = file("/cpu.max");
  const bool is_v2 = !limit.text().empty();
  const int64_t quota = (is_v2 ? limit : file("/cpu.cfs_quota_us")).NumberAfter("");
  const int64_t period =
      is_v2 ? limit.NumberAfter(" ") : file("/cpu.cfs_period_us").NumberAfter("");
  if (quota <= 0 || period <= 0) return;
  processors_ = std::min(processors_, static_cast<double>(quota) / static_cast<double>(period));
  statistics_.push_back(directory + "/cpu.stat");
}

uint64_t CpuQuota::TimesThrottled() const {
  uint64_t times = 0;
  for (const std::string& path : statistics_) {
    times += KernelFile(path.c_str()).NumberAfter("nr_throttled ");
  }
  return times;
}

bool ThreadsAreQueueing() {
  static const int64_t processors = sysconf(_SC_NPROCESSORS_ONLN);
  return KernelFile("/proc/loadavg").NumberAfter(" ", 3) > processors;
}

}  // namespace plait::core
