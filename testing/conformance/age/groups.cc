// More groups than a narrow identifier or a fixed table tells apart.
#include "testing/conformance/age/support.h"

namespace plait::conformance {
namespace {

void AddCallAndMessages(Workload& work, const Group& group, uint64_t number) {
  const uint64_t bytes = number % 16 == 5 ? kRendezvousBytes : FewBytes(number);
  work.Add(VariedCall(kCollectives[number % kCollectives.size()], number, bytes, group.size()));
  AddRingMessages(work, group, {.number = number, .bytes = bytes});
}

// The world group stays in use, and so would collide with a subgroup that reused its identifier.
CONFORMANCE_TEST(AGE_7, ManyGroupsInTurn, .fewest_ranks = 2, .most_ranks = 2) {
  const Group& world = rank.world();
  Workload in_world(rank, world, 4 * kRendezvousBytes);
  Workload in_group(rank, world, 4 * kRendezvousBytes);
  const Message stray = Message::To(rank.number(), rank.At(1), 8);
  for (uint64_t number = 0; number < ByLevel(rank, 6, 270, 1100); ++number) {
    rank.NoteProgress();
    const Group group =
        world.Subgroup({static_cast<int>(number % 2), static_cast<int>(1 - number % 2)});
    in_group.UseGroup(group);
    AddCallAndMessages(in_world, world, 2 * number);
    AddCallAndMessages(in_group, group, 2 * number + 1);
    in_world.Post(Posting::kBatch);
    const auto result = in_group.Finish(Posting::kBatch);
    ASSERT_TRUE(in_world.Finish()) << "in the world, beside its subgroup number " << number;
    ASSERT_TRUE(result) << "in a subgroup that came after " << number << " others";
    ASSERT_TRUE(RandomCallsWork(rank, group, ByLevel(rank, 1, 2, 4)))
        << "in a subgroup that came after " << number << " others";
    if (number % 4 != 0 || accelerator != nullptr) continue;
    // A message that is never received must not reach a later group.
    world.Barrier();
    const Request unread = group.Post(stray.op().Peer(1 - group.rank()));
    world.Barrier();
  }
}

CONFORMANCE_TEST(AGE_7, ManyGroupsAtOnce, .fewest_ranks = 2, .most_ranks = 2) {
  // A device's communicator may take hundreds of megabytes.
  const uint64_t count =
      accelerator != nullptr ? ByLevel(rank, 4, 18, 34) : ByLevel(rank, 4, 70, 130);
  std::vector<Group> groups;
  while (groups.size() < count) {
    rank.NoteProgress();
    groups.push_back(rank.world().Subgroup({0, 1}));
  }
  std::vector<Workload> work;
  for (const Group& group : groups) work.emplace_back(rank, group, 4 * kRendezvousBytes);
  // After the first round, every third is destroyed and made anew.
  for (uint64_t round = 0; round < 2; ++round) {
    for (uint64_t i = 0; i < count; ++i) {
      rank.NoteProgress();
      if (round == 1 && i % 3 == 0) groups[i] = rank.world().Subgroup({0, 1});
    }
    for (uint64_t step = 0; step < count; ++step) {
      const bool reversed = rank.number() == 1 && accelerator == nullptr;
      const uint64_t i = reversed ? count - 1 - step : step;
      AddCallAndMessages(work[i], groups[i], round * count + i);
      work[i].Post(Posting::kBatch);
    }
    for (uint64_t i = 0; i < count; ++i) {
      rank.NoteProgress();
      EXPECT_TRUE(work[i].Finish())
          << "in group " << i << " of " << count << " that are in use at once";
    }
    if (::testing::Test::HasFailure()) return;
  }
}

}  // namespace
}  // namespace plait::conformance
