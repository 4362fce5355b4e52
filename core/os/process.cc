#include "core/os/process.h"

#include <pthread.h>
#include <sys/random.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <system_error>
#include <utility>

#include "core/os/descriptor.h"
#include "core/text/text.h"

namespace plait::core {

std::optional<std::string> Environment(const char* name) {
  const std::string_view value = Trim(OrEmpty(std::getenv(name)));
  if (value.empty()) return std::nullopt;
  return std::string(value);
}

std::vector<std::vector<std::string>> ReadAncestry(const char* file) {
  std::vector<std::vector<std::string>> ancestry;
  for (std::string process = "self"; process != "0";) {
    std::ifstream words(Cat("/proc/", process, "/", file));
    if (!words) break;
    std::vector<std::string>& read = ancestry.emplace_back();
    for (std::string word; std::getline(words, word, '\0');) read.push_back(std::move(word));
    std::ifstream status(Cat("/proc/", std::exchange(process, "0"), "/status"));
    for (std::string line; std::getline(status, line);) {
      if (line.starts_with("PPid:")) process = Trim(line.substr(line.find(':') + 1));
    }
  }
  return ancestry;
}

void Warn(std::string_view message) { std::fputs(Cat("plait: ", message, "\n").c_str(), stderr); }

bool DebugEnabled() {
  static const bool enabled = Environment("PLAIT_DEBUG").value_or("0") != "0";
  return enabled;
}

void Debug(std::string_view message) {
  if (DebugEnabled()) Warn(message);
}

static thread_local bool is_own_thread = false;

bool IsOwnThread() { return is_own_thread; }

std::thread StartThread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  const auto restore = [](const sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&previous);
  try {
    std::thread thread([body = std::move(body)] {
      is_own_thread = true;
      body();
    });
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    Fail(PLAIT_ERROR_LIMIT, "cannot start a thread: ", error.what(),
         " (raise `ulimit -u`, the cgroup's pids.max, or `ulimit -v`)");
  }
}

std::string RandomBytes(size_t count) {
  std::string bytes(count, '\0');
  while (getrandom(bytes.data(), count, 0) != static_cast<ssize_t>(count)) {
    if (errno != EINTR) FailWithErrno("cannot get random bytes");
  }
  return bytes;
}

uint64_t RandomId() {
  uint64_t id = 0;
  std::memcpy(&id, RandomBytes(sizeof(id)).data(), sizeof(id));
  return id;
}

}  // namespace plait::core
