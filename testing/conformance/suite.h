// How a conformance test is written. Its body runs once in each rank's own process:
//
//   CONFORMANCE_TEST(COL_1, Barrier, .fewest_ranks = 2) { rank.world().Barrier(); }
//
// COL_1 is a requirement in docs/requirements.md. assertions.h says how a test fails.
#pragma once

#include <chrono>
#include <climits>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plait/plait.hpp"
#include "testing/conformance/assertions.h"
#include "testing/conformance/generator/campaign.h"
#include "testing/conformance/process/facts.h"

namespace plait::conformance {

using namespace std::chrono_literals;

struct Assignment;

// What a test's body knows about its place in the job.
class Rank {
 public:
  Rank(Store store, GroupConfig config, const Assignment& assignment);

  int number() const { return config_.rank; }
  int size() const { return config_.size; }
  // The rank at a distance, of either sign, around the ring.
  int At(int distance) const { return ((number() + distance) % size() + size()) % size(); }
  bool Has(uint64_t capability) const { return (campaign().capabilities & capability) != 0; }
  uint64_t seed() const { return campaign().seed; }
  Level level() const { return campaign().level; }
  // Where the ranks can reach rank 0, as a URL has it.
  const std::string& first_host() const;

  // The file of the plugin under test, on this host. Of shm+NAME it is NAME's.
  const std::string& plugin_path() const;
  // Nothing for host memory.
  std::optional<int> device() const;

  const Campaign& campaign() const;
  // Which of the campaign's groups this is.
  int group() const;
  Spec only_case() const;
  std::chrono::duration<double> soak_time() const;

  // Starts the time limit afresh. A long test calls this at least every few seconds.
  void NoteProgress();
  // Also restarts the time limit. If the rank then fails, crashes or hangs, the coordinator shrinks
  // this call.
  void NoteCall(const Spec& spec, int ranks);
  // Keeps later failures from being blamed on the call that NoteCall named.
  void ForgetCall();
  // Files the next failure under `requirement`, and not under the test's own.
  void NoteBrokenRequirement(const char* requirement);

  // Names the plugin's function that this thread is in, or with "" none, for a crash or a hang.
  static void NotePluginCall(const char* function);

  // From the first call of this, any test fails if the process changes. Changes that come earlier,
  // with loading or opening, would fail every test, and are left to the PRC tests.
  void WatchProcess();
  ::testing::AssertionResult ProcessIsUnchanged();

  // Created on first use, which also calls WatchProcess.
  const Group& world();
  // A timeout that is soon over, yet ample for creating a group on this backend and machine.
  std::chrono::milliseconds ShortTimeout();
  // For creating other worlds.
  GroupConfig config() const { return config_; }

  // These go through a store, and so do not depend on the backend under test.
  void SetKey(const std::string& key, const std::string& value = "");
  std::string WaitForKey(const std::string& key);
  bool HasKey(const std::string& key);
  // Waits for a key that no other rank needs, and removes it.
  std::string TakeKey(const std::string& key);
  // Waits for every rank. Each barrier needs its own name.
  void StoreBarrier(const std::string& name);

  // These end or pause the rank, without its supervisor counting that as a failure.
  [[noreturn]] void Die();
  [[noreturn]] void Exit();
  // Stops until another rank calls Resume. The key "stopped N" is set once rank N has stopped.
  void Stop();
  void Resume(int rank);

  // Skips the test for a reason that the coordinator cannot know, such as a missing optional
  // function. Every rank calls this, and then returns.
  void Skip(const std::string& reason);
  // Tells the supervisor that the body ran to its end.
  void ReportFinished();

 private:
  Store store_;
  GroupConfig config_;
  const Assignment& assignment_;
  std::optional<Group> world_;
  std::vector<Facts> watched_;
  std::chrono::steady_clock::duration creation_time_{};
};

enum class Where : uint8_t { kAnywhere, kHost, kDevice };

enum class Only : uint8_t { kAlways, kInAFullRun, kInASoak, kForACase };

struct Traits {
  uint64_t needs = 0;  // Capabilities without which it is skipped.
  int fewest_ranks = 1;
  int most_ranks = INT_MAX;
  // Its calls are drawn from the seed, and shared out over groups of every size.
  bool drawn = false;
  Only only = Only::kAlways;
  Where where = Where::kAnywhere;  // Skipped unless the run's buffers are there.
  // Ranks use groups in different orders. On a device, that takes independent progress: `tagged`.
  bool reorders_groups = false;
  // Runs in each rank before anything loads the backend, as a run on devices does before the body.
  void (*before_loading)(int rank, int size) = nullptr;
  // It loads the plugin itself, so the core must not: there is no world, and no accelerator.
  bool drives_plugin = false;
};

struct Case {
  // "COL-1".
  std::string requirement;
  std::string name;
  Traits traits;
  void (*body)(Rank& rank);
};

std::vector<Case>& Cases();
bool RegisterCase(const char* requirement, const char* name, Traits traits,
                  void (*body)(Rank&)) noexcept;

#define CONFORMANCE_TEST(requirement, name, ...)                                          \
  void name##Body(::plait::conformance::Rank& rank);                                      \
  const bool k##name##Registered =                                                        \
      ::plait::conformance::RegisterCase(#requirement, #name, {__VA_ARGS__}, name##Body); \
  void name##Body([[maybe_unused]] ::plait::conformance::Rank& rank)

}  // namespace plait::conformance
