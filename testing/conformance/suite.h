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

struct Order;

// What a test's body knows about its place in the job.
class Rank {
 public:
  Rank(Store store, GroupConfig config, const Order& order);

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
  // So does this. If the rank then fails, crashes or hangs, the coordinator shrinks this call.
  void NoteCall(const Spec& spec, int ranks);
  // A failure from here on is not that call's.
  void ForgetCall();
  // For a failure that is about to be reported, and that is not of the test's own requirement.
  void NoteBrokenRequirement(const char* requirement);

  // Names the plugin's function that this thread is in, or with "" none, for a crash or a hang.
  static void NotePluginCall(const char* function);

  // From the first call of this, any test fails if the process changes. Changes that come earlier,
  // with loading or opening, would fail every test, and are left to the PRC tests.
  void WatchProcess();
  ::testing::AssertionResult ProcessIsUnchanged();

  // Created on first use, which also begins that watch.
  const Group& world();
  // A timeout that is soon over, yet ample for creating a group on this backend and machine.
  std::chrono::milliseconds ShortTimeout();
  // For creating other worlds.
  GroupConfig config() const { return config_; }

  // These go through a store, and so do not depend on the backend under test.
  void Say(const std::string& word, const std::string& value = "");
  std::string Hear(const std::string& word);
  bool HasHeard(const std::string& word);
  // Hears a word that no other rank needs, and forgets it.
  std::string Take(const std::string& word);
  // Waits for every rank. Each meeting needs its own name.
  void Meet(const std::string& name);

  // These end or pause the rank, with its supervisor's consent.
  [[noreturn]] void Die();
  [[noreturn]] void Exit();
  // Until another rank calls Resume. Says "stopped N" once it has stopped.
  void Stop();
  void Resume(int rank);

  // For what the coordinator cannot know, such as which optional functions the plugin has. Every
  // rank calls it, and returns.
  void Skip(const std::string& reason);
  // Tells the supervisor that the body ran to its end.
  void ReportFinished();

 private:
  Store store_;
  GroupConfig config_;
  const Order& order_;
  std::optional<Group> world_;
  std::vector<Facts> watched_;
  std::chrono::steady_clock::duration creation_time_{};
};

enum class Where : uint8_t { kAnywhere, kHost, kDevice };

enum class Only : uint8_t { kNot, kInAFullRun, kInASoak, kForACase };

struct Traits {
  uint64_t needs = 0;  // Capabilities without which it is skipped.
  int fewest_ranks = 1;
  int most_ranks = INT_MAX;
  // Its calls are drawn from the seed, and shared out over groups of every size.
  bool drawn = false;
  Only only = Only::kNot;
  Where where = Where::kAnywhere;  // Its buffers must be, or it is skipped.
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
