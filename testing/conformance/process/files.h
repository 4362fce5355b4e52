// The names that this process has made, in the places where backends keep theirs. Other processes
// may use those places too, so a name counts only on evidence that this one made or used it.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

namespace plait::conformance {

class FileWatch {
 public:
  // Starts watching /tmp, /var/tmp, /dev/shm, TMPDIR, the working directory and System V shared
  // memory.
  FileWatch();
  FileWatch(const FileWatch&) = delete;
  FileWatch& operator=(const FileWatch&) = delete;
  ~FileWatch();

  // Notes what the process has open, mapped or bound. Where the kernel does not report who creates
  // a file, that is the only evidence.
  void Look();
  // What it has made since the watch began, and still exists. With `unused_only`, that leaves out
  // directories and what it still holds, which a library may keep until the process exits.
  std::vector<std::string> Remaining(bool unused_only);

 private:
  std::set<std::string> ListEntries() const;
  void ReadCreations();

  std::set<std::filesystem::path> directories_;
  std::set<std::string> before_;
  std::set<std::string> evidence_;
  int events_;  // From fanotify, or -1.
};

}  // namespace plait::conformance
