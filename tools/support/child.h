// A process that this one starts, and whose output it reads. It never outlives its owner.
#pragma once

#include <poll.h>
#include <sys/types.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace plait::tools {

struct Launch {
  std::vector<std::string> arguments;                // The first is looked up on PATH.
  std::map<std::string, std::string> environment{};  // Added to this process's.
  bool keeps_input = false;
  std::optional<int> cpu{};
};

class Child {
 public:
  // `stream` is STDOUT_FILENO or STDERR_FILENO.
  using Sink = std::function<void(int stream, std::string_view data)>;

  // Throws if the program cannot be started.
  explicit Child(const Launch& launch);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  // Appends the descriptors that become readable when Update has something to do.
  void Watch(std::vector<pollfd>& watched) const;
  // Passes the child's output to `sink`, and notices its exit. Never blocks.
  void Update(const Sink& sink);
  // Waits up to `ms` for output or an exit, and then calls Update.
  void Await(int ms, const Sink& sink);
  void Signal(int signal) const;

  pid_t pid() const { return pid_; }
  // As waitpid gives it, once it has ended.
  std::optional<int> status() const { return status_; }

 private:
  pid_t pid_;
  int pidfd_ = -1;
  std::array<int, 2> pipes_{-1, -1};
  std::optional<int> status_;
};

// "SEGV" for SIGSEGV, and null for a real-time signal.
const char* SignalName(int signal);

// "exited with code 3" or "was killed by SIGSEGV".
std::string DescribeStatus(int status);
// As a shell would report it.
int ExitCode(int status);
std::string OwnPath();

// Makes the orphans of this process's descendants its own children, for KillOrphans to find.
// Call it before starting any Child.
void AdoptOrphans();
// Every child that is newer than AdoptOrphans, and so also each Child that is still running.
std::vector<pid_t> Orphans();
// Kills and reaps them. Call it when each Child has ended.
void KillOrphans();

}  // namespace plait::tools
