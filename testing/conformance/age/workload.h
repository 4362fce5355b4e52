// Checked calls that cost little beyond the calls themselves, for tests that make millions.
//
// Inputs and expected results are cut from tapes that are computed once, at a place that differs
// from call to call. The calls of a round share two arenas, so that a device is copied to and from
// once a round.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {

constexpr int kMostWorkloadRanks = 8;

struct Call {
  plait_kind kind;
  // Determines the data, the type and the reduction. A send and its receive have the same number.
  uint64_t number;
  uint64_t bytes;  // Of one block. It is rounded up to whole elements.
  int peer = 0;    // The root, destination or source.
  uint32_t tag = 0;
  bool in_place = false;  // Ignored where there is no such form.
  bool any_source = false;
};

// A collective whose root, and whether it is in place, follow from its number.
Call VariedCall(plait_kind kind, uint64_t number, uint64_t bytes, int ranks);
// A small size, from 8 to 71 bytes.
inline uint64_t FewBytes(uint64_t number) { return 8 + Scramble(number, 1) % 64; }

enum class Posting : uint8_t { kBlocking, kOneByOne, kBatch };

// On the accelerator, if there is one. Otherwise `shared` memory is from plait_alloc.
std::shared_ptr<std::byte[]> AllocateArena(uint64_t bytes, bool shared = false);

class Workload {
 public:
  // Allocates an input and an output arena, each of `bytes`.
  Workload(Rank& rank, const Group& group, uint64_t bytes, bool shared = false);
  // Allocates no arenas: call UseArenas.
  Workload(Rank& rank, const Group& group) : rank_(&rank), group_(&group) {}

  // Call these two only between rounds.
  void UseArenas(std::span<std::byte> inputs, std::span<std::byte> outputs);
  void UseGroup(const Group& group) { group_ = &group; }

  // Adds a call to the round. Not allowed once a call of the round has been posted.
  void Add(const Call& call);
  size_t size() const { return entries_.size(); }
  // Starts the next `count` calls of the round. Throws if one is refused, or blocks and fails.
  void Post(Posting posting, size_t count = SIZE_MAX);
  // Whether the call that was posted last completes within the timeout.
  bool EndsWithin(std::chrono::milliseconds timeout) {
    return requests_.back().second.WaitFor(timeout).has_value();
  }
  // Starts the rest, waits for all, checks their results, and begins a new round.
  ::testing::AssertionResult Finish(Posting posting = Posting::kBlocking);

 private:
  // One period of elements, stored twice so that a whole period can be read from any offset.
  using Tape = std::vector<std::byte>;

  struct Flavor {
    plait_type type;
    plait_reduction reduction;
    std::vector<Tape> inputs;  // By rank.
    Tape reduced;
  };

  struct Arena {
    std::byte* Take(uint64_t bytes);
    std::byte* OnHost(std::byte* address);
    void Store();
    void Fetch();

    std::span<std::byte> memory;
    std::shared_ptr<std::byte[]> owned;
    std::vector<std::byte> host_copy;  // If the memory is on a device.
    uint64_t used = 0;
  };

  // Elements of an output, which must be those of a tape from its element `first`.
  struct Expected {
    const std::byte* start;
    uint64_t count;
    const Tape* tape;
    uint64_t first;
  };

  using Counts = std::array<uint64_t, kMostWorkloadRanks>;

  struct Entry {
    Call call;
    const Flavor* flavor;
    Op op;
    Counts input_counts;
    Counts output_counts;
    size_t expected_end;  // In expected_.
    plait_result result;
  };

  const Flavor& FlavorOf(uint64_t number) const;
  void AddP2p(Entry& entry, uint64_t count, uint64_t first);
  void AddCollective(Entry& entry, uint64_t count, uint64_t first);
  std::string Name(const Entry& entry) const;
  ::testing::AssertionResult Verify(const Entry& entry, size_t expected_begin) const;

  Rank* rank_;
  const Group* group_;
  Arena inputs_;
  Arena outputs_;
  std::vector<Entry> entries_;
  std::vector<Expected> expected_;
  size_t started_ = 0;
  std::vector<std::pair<size_t, Request>> requests_;  // With the index of each one's entry.
};

}  // namespace plait::conformance
