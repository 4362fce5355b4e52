#include "plugins/shm/test_memory_model.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <optional>
#include <random>
#include <unordered_map>
#include <vector>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>

extern "C" {
void AnnotateIgnoreReadsBegin(const char* file, int line);
void AnnotateIgnoreReadsEnd(const char* file, int line);
}
#define PLAIT_IF_TSAN(...) __VA_ARGS__
#else
#define PLAIT_IF_TSAN(...)
#endif

namespace plait::shm::model {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr uint64_t kMaxSteps = 2'000'000;
constexpr uint32_t kNever = UINT32_MAX;

// The model's own state passes between fibers with no synchronization, so TSan must not see it.
struct HiddenFromTsan {
  HiddenFromTsan() { PLAIT_IF_TSAN(AnnotateIgnoreReadsBegin(__FILE__, __LINE__)); }
  ~HiddenFromTsan() { PLAIT_IF_TSAN(AnnotateIgnoreReadsEnd(__FILE__, __LINE__)); }
};

using Clock = std::array<uint32_t, kMaxModelRanks>;

void Join(Clock& clock, const Clock& other) {
  for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

// How much of each rank's past comes before some point.
struct View {
  void Add(const View& other) {
    Join(steps, other.steps);
    Join(releases, other.releases);
  }

  Clock steps{};     // Atomic operations, which limit what a load may return.
  Clock releases{};  // Releases, which order plain memory.
};

struct Version {
  uint64_t value;
  View released;  // What acquiring it gives.
  Clock seen_at;  // The step at which each rank first read or wrote it.
};

struct Rank {
  enum class State : uint8_t { kRunnable, kAsleep, kFinished };

  State state = State::kRunnable;
  View view;
  View loaded;                  // What an acquire fence would add.
  View fenced;                  // What a relaxed store releases: the view at the last fence.
  std::optional<View> rings;    // Of the rings that it has not cleared.
  std::deque<uint64_t> tokens;  // An address for each release, by which TSan knows it.
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context{};
  void* fiber = nullptr;
};

struct Execution {
  uint32_t seed;
  const std::function<void(int)>& body;
  std::vector<Rank> ranks;
  std::mt19937 random{seed};
  // Short turns find narrow windows, and long ones let a rank get far ahead.
  uint32_t mean_turn = 2U << seed % 4 * 2;
  std::unordered_map<const void*, std::vector<Version>> words{};
  Clock fence_steps{};  // All that came before the seq_cst fences so far.
  int current = 0;
  uint64_t steps = 0;
  ucontext_t scheduler{};
  void* scheduler_fiber = nullptr;
};

Execution* execution = nullptr;
std::set<Site> sites;
std::optional<Site> weakened;

Rank& Self() { return execution->ranks[execution->current]; }

void Switch(ucontext_t& from, ucontext_t& to, [[maybe_unused]] void* fiber) {
  PLAIT_IF_TSAN(__tsan_switch_to_fiber(fiber, __tsan_switch_to_fiber_no_sync));
  swapcontext(&from, &to);
}

void ToScheduler() { Switch(Self().context, execution->scheduler, execution->scheduler_fiber); }

void RankMain() {
  Execution& own = *execution;
  void* const scheduler_fiber = own.scheduler_fiber;
  own.body(CurrentRank());
  {
    const HiddenFromTsan hidden;
    Self().state = Rank::State::kFinished;
  }
  // TSan does not let a fiber end while its accesses are hidden.
  PLAIT_IF_TSAN(__tsan_release(&own));
  ucontext_t unused;
  Switch(unused, own.scheduler, scheduler_fiber);
}

void MakeFiber(Rank& rank) {
  getcontext(&rank.context);
  rank.context.uc_stack = {.ss_sp = rank.stack.get(), .ss_size = kStackBytes};
  makecontext(&rank.context, RankMain, 0);
  PLAIT_IF_TSAN(rank.fiber = __tsan_create_fiber(0));
}

// Begins an atomic operation.
Rank& Step() {
  if (++execution->steps > kMaxSteps) Fail("the ranks poll forever");
  if (RandomBelow(execution->mean_turn) == 0) ToScheduler();
  ++Self().view.steps[execution->current];
  return Self();
}

bool IsOrdered(std::memory_order order, std::source_location at, bool is_fence = false) {
  if (order == std::memory_order_relaxed) return false;
  if (order == std::memory_order_seq_cst && !is_fence) return true;
  const Site site{at.file_name(), at.line(), is_fence};
  sites.insert(site);
  return site != weakened;
}

View Release(Rank& self) {
  self.tokens.emplace_back();
  PLAIT_IF_TSAN(__tsan_release(&self.tokens.back()));
  self.view.releases[execution->current] = self.tokens.size();
  return self.view;
}

void Acquire(Rank& self, const View& view) {
  for (size_t rank = 0; rank < execution->ranks.size(); ++rank) {
    if (view.releases[rank] <= self.view.releases[rank]) continue;
    PLAIT_IF_TSAN(__tsan_acquire(&execution->ranks[rank].tokens[view.releases[rank] - 1]));
  }
  self.view.Add(view);
}

// Oldest first.
std::vector<Version>& VersionsOf(const void* word) {
  std::vector<Version>& versions = execution->words[word];
  if (versions.empty()) versions.push_back({});
  return versions;
}

void See(const Rank& self, Version& version) {
  uint32_t& seen_at = version.seen_at[execution->current];
  seen_at = std::min(seen_at, self.view.steps[execution->current]);
}

void Append(const Rank& self, const void* word, uint64_t value, const View& released) {
  Version& version = VersionsOf(word).emplace_back(Version{value, released});
  version.seen_at.fill(kNever);
  See(self, version);
}

// Coherence: a load cannot go behind a version that was read or written before it.
size_t OldestReadable(const Rank& self, const std::vector<Version>& versions) {
  for (size_t index = versions.size() - 1;; --index) {
    for (int rank = 0; rank < kMaxModelRanks; ++rank) {
      if (versions[index].seen_at[rank] <= self.view.steps[rank]) return index;
    }
  }
}

}  // namespace

const std::set<Site>& Sites() { return sites; }
void Weaken(const Site& site) { weakened = site; }

void Run(int ranks, uint32_t seed, const std::function<void(int)>& body) {
  Execution own{seed, body, std::vector<Rank>(ranks)};
  execution = &own;
  PLAIT_IF_TSAN(own.scheduler_fiber = __tsan_get_current_fiber());
  for (Rank& rank : own.ranks) MakeFiber(rank);
  for (const HiddenFromTsan hidden;;) {
    const auto count = [&](Rank::State state) {
      return std::ranges::count(own.ranks, state, &Rank::state);
    };
    if (count(Rank::State::kFinished) == ranks) break;
    if (count(Rank::State::kRunnable) == 0) Fail("a wake-up was lost: every rank sleeps");
    own.current = static_cast<int>(RandomBelow(ranks));
    if (Self().state == Rank::State::kRunnable) Switch(own.scheduler, Self().context, Self().fiber);
  }
  PLAIT_IF_TSAN(__tsan_acquire(&own));
  PLAIT_IF_TSAN(for (const Rank& rank : own.ranks) __tsan_destroy_fiber(rank.fiber));
  execution = nullptr;
}

void Fail(const std::string& why) {
  std::fprintf(stderr, "with seed %u, %s\n", execution->seed, why.c_str());
  std::_Exit(1);
}

int CurrentRank() {
  const HiddenFromTsan hidden;
  return execution->current;
}

uint32_t RandomBelow(uint32_t bound) {
  const HiddenFromTsan hidden;
  return execution->random() % bound;
}

void Yield() {
  const HiddenFromTsan hidden;
  ToScheduler();
}

void Ring(int rank) {
  const HiddenFromTsan hidden;
  const View released = Release(Step());
  Rank& sleeper = execution->ranks[rank];
  if (!sleeper.rings) sleeper.rings.emplace();
  sleeper.rings->Add(released);
  if (sleeper.state == Rank::State::kAsleep) sleeper.state = Rank::State::kRunnable;
}

void ClearRings() {
  const HiddenFromTsan hidden;
  Rank& self = Step();
  if (self.rings) Acquire(self, *self.rings);
  self.rings.reset();
}

void SleepUntilRung() {
  const HiddenFromTsan hidden;
  if (!Self().rings) Self().state = Rank::State::kAsleep;
  ToScheduler();
}

uint64_t Load(const void* word, std::memory_order order, std::source_location at) {
  const HiddenFromTsan hidden;
  Rank& self = Step();
  std::vector<Version>& versions = VersionsOf(word);
  const size_t oldest = OldestReadable(self, versions);
  Version& version = versions[oldest + RandomBelow(versions.size() - oldest)];
  See(self, version);
  self.loaded.Add(version.released);
  if (IsOrdered(order, at)) Acquire(self, version.released);
  return version.value;
}

void Store(const void* word, uint64_t value, std::memory_order order, std::source_location at) {
  const HiddenFromTsan hidden;
  Rank& self = Step();
  Append(self, word, value, IsOrdered(order, at) ? Release(self) : self.fenced);
}

uint64_t Modify(const void* word, uint64_t keep, uint64_t set) {
  const HiddenFromTsan hidden;
  Rank& self = Step();
  const Version latest = VersionsOf(word).back();
  Acquire(self, latest.released);
  Append(self, word, (latest.value & keep) | set, Release(self));
  return latest.value;
}

}  // namespace plait::shm::model

namespace plait::shm {

void Fence(std::memory_order order, std::source_location at) {
  using namespace model;
  const HiddenFromTsan hidden;
  Rank& self = Step();
  if (!IsOrdered(order, at, true)) return;
  if (order != std::memory_order_release) Acquire(self, self.loaded);
  if (order == std::memory_order_seq_cst) {
    Join(self.view.steps, execution->fence_steps);
    execution->fence_steps = self.view.steps;
  }
  if (order != std::memory_order_acquire) self.fenced = Release(self);
}

}  // namespace plait::shm
