// The two kinds of trial, and what their drivers share. A driver never loads the plugin.
#pragma once

#include <sys/mman.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <new>
#include <string>
#include <vector>

namespace plait::chaos {

using Clock = std::chrono::steady_clock;

// A job that takes this long to recover has hung.
constexpr std::chrono::seconds kHang(50);

struct Settings {
  std::string backend;
  std::vector<std::string> hosts;      // Their process ids. Empty for this host alone.
  std::chrono::milliseconds patience;  // The deadline, where only a deadline can end the trouble.
};

// What a run reports besides its failures.
struct Findings {
  std::vector<double> delays_ms;      // From a kill to each survivor's error.
  std::map<std::string, int> events;  // How often each happened.
};

// Each returns what went wrong.
std::string RunShrinkingTrial(const Settings& settings, uint64_t seed, Findings& findings);
std::string RunHealingTrial(const Settings& settings, uint64_t seed, Findings& findings);

// A value in memory that forked children share.
template <typename T>
class Shared {
 public:
  Shared() {
    void* const memory =
        mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    value_ = new (memory) T{};
  }
  Shared(const Shared&) = delete;
  ~Shared() { munmap(value_, sizeof(T)); }

  T& operator*() const { return *value_; }

 private:
  T* value_;
};

}  // namespace plait::chaos
