#include "tools/support/child.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <system_error>

namespace plait::tools {
namespace {

// SYS_pidfd_open, which the headers of Linux before 5.3 lack.
constexpr int kPidfdOpen = 434;

std::array<int, 2> Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a pipe");
  }
  return ends;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> Environment(const std::map<std::string, std::string>& added) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!added.contains(std::string(*entry, std::strcspn(*entry, "=")))) {
      entries.emplace_back(*entry);
    }
  }
  for (const auto& [name, value] : added) entries.emplace_back(name).append("=").append(value);
  return entries;
}

// Between fork and exec, so it makes only system calls.
void Prepare(const Launch& launch, pid_t parent, int output, int error) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  if (!launch.keeps_input) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(output, STDOUT_FILENO);
  dup2(error, STDERR_FILENO);
  if (!launch.cpu) return;
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(*launch.cpu, &cpus);
  sched_setaffinity(0, sizeof(cpus), &cpus);
}

// Scans /proc for this process's children, since not every kernel has a file that lists them.
std::vector<pid_t> Children() {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    std::string stat;
    if (std::isdigit(entry.path().filename().c_str()[0]) == 0) continue;
    std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    const size_t name_end = stat.rfind(") ");  // Then come its state and its parent.
    if (name_end != std::string::npos && std::stoi(stat.substr(name_end + 4)) == getpid()) {
      children.push_back(std::stoi(stat));
    }
  }
  return children;
}

// Children that a shell started before it became this program, as for `> >(tee log)`.
std::vector<pid_t> inherited_children;

}  // namespace

Child::Child(const Launch& launch) {
  std::vector<std::string> arguments = launch.arguments;
  std::vector<std::string> environment = Environment(launch.environment);
  const std::vector<char*> argv = Pointers(arguments);
  const std::vector<char*> envp = Pointers(environment);
  const std::array pipes{Pipe(), Pipe(), Pipe()};  // Output, error, and why exec failed.
  std::signal(SIGCHLD, SIG_DFL);  // If it came ignored, no child could be waited for.
  const pid_t parent = getpid();
  pid_ = fork();
  int failure = pid_ < 0 ? errno : 0;
  if (pid_ == 0) {
    Prepare(launch, parent, pipes[0][1], pipes[1][1]);
    execvpe(argv[0], argv.data(), envp.data());
    failure = errno;
    _exit(write(pipes[2][1], &failure, sizeof(failure)) > 0 ? 127 : 126);
  }
  for (const auto& ends : pipes) close(ends[1]);
  const bool started = read(pipes[2][0], &failure, sizeof(failure)) <= 0 && pid_ > 0;
  close(pipes[2][0]);
  pipes_ = {pipes[0][0], pipes[1][0]};
  if (!started) {
    for (const int fd : pipes_) close(fd);
    if (pid_ > 0) waitpid(pid_, nullptr, 0);
    throw std::system_error(failure, std::generic_category(), "cannot run " + arguments[0]);
  }
  for (const int fd : pipes_) fcntl(fd, F_SETFL, O_NONBLOCK);
  pidfd_ = static_cast<int>(syscall(kPidfdOpen, pid_, 0));
}

Child::~Child() {
  if (!status_) {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  for (const int fd : {pipes_[0], pipes_[1], pidfd_}) {
    if (fd >= 0) close(fd);
  }
}

void Child::Watch(std::vector<pollfd>& watched) const {
  for (const int fd : {pipes_[0], pipes_[1], status_ ? -1 : pidfd_}) {
    watched.push_back({fd, POLLIN, 0});
  }
}

void Child::Update(const Sink& sink) {
  if (int status = 0; !status_ && waitpid(pid_, &status, WNOHANG) == pid_) status_ = status;
  std::array<char, 65536> buffer;  // All that a pipe holds.
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    int& fd = pipes_[stream - 1];
    const ssize_t got = fd < 0 ? -1 : read(fd, buffer.data(), buffer.size());
    if (got > 0) sink(stream, {buffer.data(), static_cast<size_t>(got)});
    if (got != 0) continue;
    close(fd);
    fd = -1;
  }
}

void Child::Await(int ms, const Sink& sink) {
  std::vector<pollfd> watched;
  Watch(watched);
  poll(watched.data(), watched.size(), ms);
  Update(sink);
}

void Child::Signal(int signal) const {
  if (!status_) kill(pid_, signal);
}

// glibc has sigabbrev_np only from 2.32 on. x86-64 and aarch64 number their signals alike.
const char* SignalName(int signal) {
  constexpr std::array kNames{"HUP",  "INT",    "QUIT", "ILL",   "TRAP", "ABRT", "BUS",  "FPE",
                              "KILL", "USR1",   "SEGV", "USR2",  "PIPE", "ALRM", "TERM", "STKFLT",
                              "CHLD", "CONT",   "STOP", "TSTP",  "TTIN", "TTOU", "URG",  "XCPU",
                              "XFSZ", "VTALRM", "PROF", "WINCH", "POLL", "PWR",  "SYS"};
  static_assert(kNames.size() == SIGSYS);
  return signal >= 1 && signal <= SIGSYS ? kNames[signal - 1] : nullptr;
}

std::string DescribeStatus(int status) {
  if (WIFEXITED(status)) return "exited with code " + std::to_string(WEXITSTATUS(status));
  const char* name = SignalName(WTERMSIG(status));
  return name != nullptr ? std::string("was killed by SIG") + name
                         : "was killed by signal " + std::to_string(WTERMSIG(status));
}

int ExitCode(int status) {
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

std::string OwnPath() { return std::filesystem::read_symlink("/proc/self/exe"); }

void AdoptOrphans() {
  if (waitpid(-1, nullptr, WNOHANG) >= 0) inherited_children = Children();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

std::vector<pid_t> Orphans() {
  std::vector<pid_t> children = Children();
  for (const pid_t spared : inherited_children) std::erase(children, spared);
  return children;
}

void KillOrphans() {
  // Killing one makes orphans of its own children.
  while (waitpid(-1, nullptr, WNOHANG) >= 0) {
    const std::vector<pid_t> children = Orphans();
    if (children.empty()) return;
    for (const pid_t child : children) kill(child, SIGKILL);
    for (const pid_t child : children) waitpid(child, nullptr, 0);
  }
}

}  // namespace plait::tools
