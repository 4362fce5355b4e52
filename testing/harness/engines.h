// What the tests of the plugins for outside engines share.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>

#include "testing/conformance/exercise.h"
#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::testing {

inline std::string ReadFile(const std::filesystem::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Lets forked ranks wait for each other, without the group under test.
class Signals {
 public:
  void Set(const std::string& word, const std::string& value = "") const {
    Store::Open(url_).Set(word, value);
  }
  std::string Wait(const std::string& word) const {
    Store store = Store::Open(url_);
    store.Wait(word, std::chrono::seconds(60));
    return store.Get(word).value_or("");
  }
  // For one rank, once.
  void Stop() const {
    Set("stopping", std::to_string(getpid()));
    raise(SIGSTOP);
  }
  pid_t AwaitStopped() const {
    const std::string pid = Wait("stopping");
    while (ReadFile("/proc/" + pid + "/stat").find(") T ") == std::string::npos) sched_yield();
    return std::stoi(pid);
  }

 private:
  std::string url_ = "file://" + FreshPath();
};

}  // namespace plait::testing
