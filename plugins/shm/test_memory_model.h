// Runs ranks as fibers under a model of C++'s memory order, in a random but repeatable way.
//
// Any atomic operation may switch ranks, and a load may return any store that coherence allows,
// not only the latest. So a missing fence shows as a lost wake-up or a wrong answer. Under TSan,
// the model also reports exactly the synchronization that C++ gives, that of fences included, so a
// missing acquire or release shows as a data race on the plain memory that it should have guarded.
//
// A seq_cst load, store or read-modify-write counts only as acquire and release, which is weaker
// than C++. A load never reads from a store that has not run yet, which is stronger.
#pragma once

#include <atomic>
#include <compare>
#include <cstdint>
#include <functional>
#include <set>
#include <source_location>
#include <string>
#include <string_view>

namespace plait::shm::model {

constexpr int kMaxModelRanks = 5;

// A line of source with an acquire, a release or a fence.
struct Site {
  auto operator<=>(const Site&) const = default;

  std::string_view file;
  uint32_t line;
  bool is_fence;
};

// Those that have run so far.
const std::set<Site>& Sites();
// From now on, that line is relaxed.
void Weaken(const Site& site);

// Runs `body` on each rank, with atomics that start as 0.
void Run(int ranks, uint32_t seed, const std::function<void(int rank)>& body);
// Ends the process, and names the seed.
[[noreturn]] void Fail(const std::string& why);

// The rest is for `body`.
int CurrentRank();
uint32_t RandomBelow(uint32_t bound);
// For a rank that polls and has found nothing to do.
void Yield();
// The doorbell. Ringing synchronizes with the clearing that follows, as a socket does. It is a
// failure if every unfinished rank sleeps.
void Ring(int rank);
void ClearRings();
void SleepUntilRung();

uint64_t Load(const void* word, std::memory_order order, std::source_location at);
void Store(const void* word, uint64_t value, std::memory_order order, std::source_location at);
// Stores `(old & keep) | set`, and returns `old`.
uint64_t Modify(const void* word, uint64_t keep, uint64_t set);

}  // namespace plait::shm::model

namespace plait::shm {

template <typename Word>
class Atomic {
 public:
  Word load(std::memory_order order = std::memory_order_seq_cst,
            std::source_location at = std::source_location::current()) const {
    return model::Load(&word_, order, at);
  }
  void store(Word value, std::memory_order order,
             std::source_location at = std::source_location::current()) {
    model::Store(&word_, value, order, at);
  }
  Word fetch_and(Word bits) { return model::Modify(&word_, bits, 0); }
  Word fetch_or(Word bits) { return model::Modify(&word_, UINT64_MAX, bits); }

 private:
  Word word_;  // The model keeps the values, by this address.
};

void Fence(std::memory_order order, std::source_location at = std::source_location::current());

}  // namespace plait::shm
