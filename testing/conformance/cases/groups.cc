#include <algorithm>

#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

void TrySubgroup(Rank& rank, const std::vector<int32_t>& members) {
  const Group& world = rank.world();
  const auto position = std::ranges::find(members, rank.number()) - members.begin();
  if (position < std::ssize(members)) {
    const Group group = world.Subgroup(members);
    EXPECT_EQ(group.rank(), position) << "the subgroup gives this process the wrong rank";
    EXPECT_EQ(group.size(), std::ssize(members)) << "the subgroup has the wrong size";
    EXPECT_TRUE(IsUsable(group)) << "in a subgroup";
    const Values in_order(std::vector(members.size(), rank.number()));
    group.Run(Placed(Allgather(in_order.data() + position, in_order.data(), 1)));
    EXPECT_EQ(in_order.Read(), members)
        << "an allgather in the subgroup has its members in the wrong order";
  }
  EXPECT_TRUE(IsUsable(world)) << "after a subgroup was destroyed";
}

CONFORMANCE_TEST(GRP_1, World) {
  const Group world = Group::Create(rank.config());
  EXPECT_EQ(world.rank(), rank.number()) << "the world gives this process the wrong rank";
  EXPECT_EQ(world.size(), rank.size()) << "the world has the wrong size";
  EXPECT_TRUE(IsUsable(world));
}

CONFORMANCE_TEST(GRP_2, SubgroupOfAll) { TrySubgroup(rank, Range(0, rank.size())); }
CONFORMANCE_TEST(GRP_2, SubgroupWithoutRankZero, .fewest_ranks = 2) {
  TrySubgroup(rank, Range(1, rank.size()));
}
CONFORMANCE_TEST(GRP_2, SubgroupInReverse, .fewest_ranks = 2) {
  for (const int first : {0, 1}) {
    std::vector<int32_t> members = Range(first, rank.size());
    std::ranges::reverse(members);
    TrySubgroup(rank, members);
  }
}
CONFORMANCE_TEST(GRP_2, SubgroupOfOne) { TrySubgroup(rank, {rank.size() - 1}); }

CONFORMANCE_TEST(GRP_3, NonMemberIsToldSo, .fewest_ranks = 2) {
  const Group& world = rank.world();
  EXPECT_TRUE(FailsWith([&] { world.Subgroup({rank.At(1)}); }, PLAIT_ERROR_NOT_MEMBER,
                        {Named(rank.number()), "not a member"}));
  EXPECT_TRUE(IsUsable(world));
}

CONFORMANCE_TEST(GRP_4, SplitByColorAndKey) {
  const Group& world = rank.world();
  const int self = rank.number();
  const Group by_parity = world.Split(self % 2, -self);
  EXPECT_EQ(by_parity.size(), (rank.size() + 1 - self % 2) / 2)
      << "the group of this rank's color has the wrong size";
  EXPECT_EQ(by_parity.rank(), by_parity.size() - 1 - self / 2)
      << "a split did not order its ranks by key";
  EXPECT_TRUE(IsUsable(by_parity));

  const Group rest = world.Split(self == 0 ? PLAIT_NO_COLOR : INT32_MAX, 0);
  ASSERT_EQ(static_cast<bool>(rest), self != 0)
      << "a split must give a group to every rank with a color, and to no other";
  if (!rest) return;
  EXPECT_EQ(rest.rank(), self - 1) << "a split with equal keys did not keep the parent's order";
  EXPECT_TRUE(IsUsable(rest.Split(rest.rank() / 2, 0)));
}

CONFORMANCE_TEST(GRP_5, RanksTranslate) {
  const Group& world = rank.world();
  const Group reversed = world.Split(0, -rank.number());
  const Group alone = reversed.Subgroup({reversed.rank()});
  for (int other = 0; other < rank.size(); ++other) {
    EXPECT_EQ(world.Translate(other, reversed), rank.size() - 1 - other)
        << "rank " << other << " translates wrongly into a reversed group";
    EXPECT_EQ(world.Translate(other, alone),
              other == rank.number() ? std::optional(0) : std::nullopt)
        << "rank " << other << " translates wrongly into a group of one";
  }
  EXPECT_EQ(alone.Translate(0, world), rank.number())
      << "the member of a group of one translates wrongly into the world";
}

void UseTwoGroups(Rank& rank, int own) {
  const std::array groups{rank.world().Subgroup(Range(0, rank.size())),
                          rank.world().Subgroup(Range(0, rank.size()))};
  for (const uint64_t count : kSmallAndLarge) {
    const Exercise first(groups[0], {.count = count, .salt = 1});
    const Exercise second(groups[1], {.count = count, .salt = 2});
    // Each rank waits on only one of the two groups.
    Request other = groups[1 - own].Post((own == 0 ? second : first).op());
    groups[own].Run((own == 0 ? first : second).op());
    other.Wait();
    EXPECT_TRUE(first.Verify());
    EXPECT_TRUE(second.Verify());
  }
}

CONFORMANCE_TEST(GRP_6, GroupsAreIndependent, .reorders_groups = true) {
  UseTwoGroups(rank, rank.number() % 2);
}
CONFORMANCE_TEST(GRP_6, GroupsShareAStream, .where = Where::kDevice) { UseTwoGroups(rank, 0); }

CONFORMANCE_TEST(GRP_7, DestroyInAnyOrder) {
  std::optional<Group> parent = Group::Create(rank.config());
  std::optional<Group> child = parent->Subgroup(Range(0, rank.size()));
  parent.reset();
  EXPECT_TRUE(IsUsable(*child)) << "after its parent was destroyed";
  // One rank at a time, so a destroy that waited for the others would never return.
  if (rank.number() > 0) rank.WaitForKey("destroyed " + std::to_string(rank.number() - 1));
  child.reset();
  rank.SetKey("destroyed " + std::to_string(rank.number()));
}

CONFORMANCE_TEST(GRP_7, DestroyEndsWhatIsPending, .fewest_ranks = 2) {
  std::optional<Group> group = Group::Create(rank.config());
  rank.StoreBarrier("created");
  if (rank.number() == 0) {
    const Exercise exercise(*group, {.count = kMiB});
    const Message in = Message::From(0, 1, 10);
    std::vector<Request> requests = group->PostBatch(std::array{in.op(), exercise.op()});
    group.reset();
    for (Request& request : requests) {
      EXPECT_TRUE(FailsWith([&] { request.Test(); }, PLAIT_ERROR_ABORTED, {"destroyed"}))
          << "when its group was destroyed";
    }
  }
  rank.StoreBarrier("destroyed");
}

CONFORMANCE_TEST(GRP_8, RankZeroMayFinishFirst, .fewest_ranks = 3) {
  std::optional<Group> world = Group::Create(rank.config());
  EXPECT_TRUE(IsUsable(*world));
  if (rank.number() == 0) world.reset();
  rank.StoreBarrier("rank 0 has left");
  if (!world) return;
  if (rank.number() <= 2) {
    const Message message =
        rank.number() == 1 ? Message::To(1, 2, kMiB) : Message::From(2, 1, kMiB);
    world->Run(message.op());
    EXPECT_TRUE(message.Verify());
  }
  EXPECT_TRUE(IsUsable(world->Subgroup(Range(1, rank.size()))));
}

CONFORMANCE_TEST(GRP_11, BadInputLeavesTheGroupUsable) {
  const Group& world = rank.world();
  const Values data(std::vector<float>(size_t{16} * rank.size()));
  const std::string size = std::to_string(rank.size());
  const std::vector<std::pair<Op, std::string>> calls{
      {Allreduce<float>(nullptr, data.data(), 4), "input is null"},
      {Allreduce<float>(data.data(), nullptr, 4), "output is null"},
      {Allreduce(data.data(), data.data() + 1, 4), "overlap"},
      {Allreduce(data.data(), data.data(), UINT64_MAX / 2), "overflows"},
      {Allreduce(data.data(), data.data(), 4, PLAIT_BIT_XOR), "bit_xor does not apply to float32"},
      {Broadcast(data.data(), 4, rank.size()), "root " + size + " is out of range"},
      {Send(data.data(), 4, rank.size()), "peer " + size + " is out of range"},
      {Recv(data.data(), 4, -2), "peer -2 is out of range"},
      {Op(PLAIT_ALLGATHERV).Buffers(data.data(), data.data() + 1, 1), "output_counts is null"},
  };
  for (const auto& call : calls) {
    EXPECT_TRUE(FailsWith([&] { world.Run(Placed(call.first)); }, PLAIT_ERROR_INVALID,
                          {call.second, "\"world\"", Named(rank.number())}));
    ASSERT_TRUE(IsUsable(world));
  }
}

}  // namespace
}  // namespace plait::conformance
