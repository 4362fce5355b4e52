#include "testing/conformance/process/files.h"

#include <fcntl.h>
#include <sys/fanotify.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "testing/conformance/process/facts.h"
#include "testing/conformance/process/usage.h"

// The portable build has the headers of Linux 4.18, and runs on later kernels too.
#ifndef FAN_REPORT_DFID_NAME
#define FAN_REPORT_DFID_NAME 0xc00
#endif
#ifndef FAN_CREATE
#define FAN_MOVED_TO 0x80
#define FAN_CREATE 0x100
struct fanotify_event_info_fid {
  uint32_t header;
  __kernel_fsid_t fsid;
};
#endif

namespace plait::conformance {
namespace {

std::set<std::string> HeldPaths() {
  std::set<std::string> paths;
  for (const int descriptor : ListDescriptors()) {
    paths.insert(TargetOf(descriptor));
    sockaddr_un address{};
    socklen_t length = sizeof(address) - 1;
    getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length);
    if (address.sun_family == AF_UNIX && address.sun_path[0] != '\0') {
      paths.insert(std::filesystem::absolute(address.sun_path).lexically_normal());
    }
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (const size_t start = line.find('/'); start != line.npos) paths.insert(line.substr(start));
  }
  return paths;
}

// The System V segments that this process made, except those marked for removal.
std::vector<std::string> OwnSegments(bool unused_only) {
  std::vector<std::string> segments;
  shm_info totals{};
  const int last = shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&totals));
  for (int index = 0; index <= last; ++index) {
    shmid_ds segment{};
    const int id = shmctl(index, SHM_STAT, &segment);
    if (id < 0 || segment.shm_cpid != getpid() || (segment.shm_perm.mode & SHM_DEST) != 0) continue;
    if (unused_only && segment.shm_nattch != 0) continue;
    segments.push_back("the System V shared memory segment " + std::to_string(id));
  }
  return segments;
}

}  // namespace

FileWatch::FileWatch()
    : events_(fanotify_init(FAN_CLOEXEC | FAN_NONBLOCK | FAN_REPORT_DFID_NAME, O_RDONLY)) {
  const char* const chosen = std::getenv("TMPDIR");
  for (const char* name : {"/tmp", "/var/tmp", "/dev/shm", ".", chosen != nullptr ? chosen : "."}) {
    std::error_code absent;
    const std::filesystem::path directory = std::filesystem::canonical(name, absent);
    if (absent) continue;
    directories_.insert(directory);
    fanotify_mark(events_, FAN_MARK_ADD, FAN_CREATE | FAN_MOVED_TO | FAN_ONDIR, AT_FDCWD, name);
  }
  before_ = ListEntries();
  // An earlier process may have had this one's id.
  for (const std::string& segment : OwnSegments(false)) before_.insert(segment);
}

FileWatch::~FileWatch() { close(events_); }

std::set<std::string> FileWatch::ListEntries() const {
  std::set<std::string> entries;
  for (const std::filesystem::path& directory : directories_) {
    std::error_code unreadable;
    for (const auto& entry : std::filesystem::directory_iterator(directory, unreadable)) {
      entries.insert(entry.path());
    }
  }
  return entries;
}

void FileWatch::ReadCreations() {
  alignas(fanotify_event_metadata) std::array<char, 4096> events;
  for (ssize_t bytes = 0; (bytes = read(events_, events.data(), events.size())) > 0;) {
    for (ssize_t at = 0; at < bytes;) {
      // An event is aligned to only four bytes.
      fanotify_event_metadata event{};
      std::memcpy(&event, &events[at], sizeof(event));
      if (event.pid == getpid() && event.event_len > event.metadata_len) {
        const auto* const directory = reinterpret_cast<const file_handle*>(
            &events[at + event.metadata_len + sizeof(fanotify_event_info_fid)]);
        const char* const name =
            reinterpret_cast<const char*>(directory + 1) + directory->handle_bytes;
        for (const std::filesystem::path& each : directories_) evidence_.insert(each / name);
      }
      at += event.event_len;
    }
  }
}

void FileWatch::Look() {
  ReadCreations();
  evidence_.merge(HeldPaths());
}

std::vector<std::string> FileWatch::Remaining(bool unused_only) {
  Look();
  const std::set<std::string> held = HeldPaths();
  std::vector<std::string> remaining = OwnSegments(unused_only);
  for (const std::string& path : ListEntries()) {
    if (!evidence_.contains(path)) continue;
    std::error_code gone;
    if (unused_only && (held.contains(path) || std::filesystem::is_directory(path, gone))) continue;
    remaining.push_back(path);
  }
  std::erase_if(remaining, [&](const std::string& name) { return before_.contains(name); });
  return remaining;
}

}  // namespace plait::conformance
