#include "tools/support/machine.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <ctime>
#include <fstream>

#include "tools/support/job.h"

namespace plait::tools {
namespace {

// Arm gives only a part's number.
std::string ProcessorName() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    if (line.starts_with("model name")) return line.substr(colon + 2);
    if (line.starts_with("CPU part")) return "CPU part " + line.substr(colon + 2);
  }
  return "an unknown processor";
}

}  // namespace

std::string DescribeMachine() {
  utsname system{};
  uname(&system);
  const double bytes = 1.0 * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return ProcessorName() + ", " + std::to_string(UsableCpus().size()) + " of " +
         std::to_string(sysconf(_SC_NPROCESSORS_ONLN)) + " processors, " +
         std::to_string(std::lround(bytes / (1 << 30))) + " GiB, " + system.sysname + " " +
         system.release + " " + system.machine;
}

std::string TimeNow() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts));
  return text.data();
}

}  // namespace plait::tools
