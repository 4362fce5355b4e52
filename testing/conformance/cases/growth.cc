// Groups that grow. A newcomer has never had a group, so unlike a subgroup's members it shares no
// history with the others, and a rank's number may have been another process's.
#include <algorithm>
#include <future>
#include <thread>

#include "testing/conformance/cases/support.h"
#include "tools/support/job.h"
#include "tools/support/launched.h"

namespace plait::conformance {
namespace {

GroupConfig Placing(GroupConfig config, int rank, int size) {
  config.rank = rank;
  config.size = size;
  return config;
}

bool OnOneHost(const Rank& rank) { return rank.first_host() == "127.0.0.1"; }

// Whether rank 1 is on rank 0's host.
bool RankZeroHasANeighbor(Rank& rank) {
  if (rank.number() < 2) rank.SetKey("host " + Named(rank.number()), tools::HostIdentity());
  return rank.WaitForKey("host rank 0") == rank.WaitForKey("host rank 1");
}

// The suite's config, with a TCP address on rank 0's host in place of the suite's store.
GroupConfig AtAPort(Rank& rank) {
  // The reservation should outlive rank 0.
  if (rank.number() == (RankZeroHasANeighbor(rank) ? 1 : 0)) {
    rank.SetKey("port", std::to_string(tools::ReservePort()));
  }
  GroupConfig config = rank.config();
  config.store = nullptr;
  config.rendezvous = "tcp://" + rank.first_host() + ":" + rank.WaitForKey("port");
  return config;
}

// Where newcomers find the group. Every rank calls this. Members that share a host would listen on
// loopback, unless the address is one that other hosts can reach.
GroupConfig Entrance(Rank& rank) { return OnOneHost(rank) ? rank.config() : AtAPort(rank); }

void Listen(const Group& group, const GroupConfig& entrance) {
  group.Listen({.rendezvous = entrance.rendezvous, .store = entrance.store});
}

// The first `size` ranks make a group that listens.
Group Listening(Rank& rank, int size, const GroupConfig& entrance) {
  Group group = Group::Create(Placing(rank.config(), rank.number(), size));
  rank.WatchProcess();
  Listen(group, entrance);
  EXPECT_TRUE(IsUsable(group)) << "in a group that listens";
  return group;
}

Group Join(const GroupConfig& entrance, int number = PLAIT_ANY_RANK) {
  return Group::Join(Placing(entrance, number, entrance.size));
}

void AwaitNewcomers(Rank& rank, const Group& group, int count) {
  const auto deadline = std::chrono::steady_clock::now() + rank.config().timeout;
  while (group.Waiting(100ms) < count) {
    if (std::chrono::steady_clock::now() > deadline || !group.LostRanks().empty()) {
      throw Error(PLAIT_ERROR_TIMEOUT, "the newcomers never came to wait");
    }
    std::this_thread::sleep_for(1ms);
  }
}

// On a busy machine a newcomer may be passed over as slow, and then stays for the next admission.
Group AdmitUntil(int size, Rank& rank, const Group& parent) {
  Group group(nullptr);
  for (const Group* last = &parent; last->size() < size; last = group ? &group : &parent) {
    AwaitNewcomers(rank, *last, size - last->size());
    Group next = last->Admit();
    if (!next) continue;
    if (next.size() == last->size()) {
      throw Error(PLAIT_ERROR_PEER_LOST, "an admission failed, and gave the old members alone");
    }
    group = std::move(next);
  }
  return group;
}

// That the group works, and holds these ranks of the test, in this order.
::testing::AssertionResult WorksWith(const Group& group, const Rank& rank,
                                     const std::vector<int32_t>& expected) {
  const Values members(std::vector(group.size(), rank.number()));
  group.Run(Placed(Allgather(members.data() + group.rank(), members.data(), 1)));
  if (members.Read() != expected) {
    return ::testing::AssertionFailure() << "the members are " << assertions::Text(members.Read())
                                         << " but should be " << assertions::Text(expected);
  }
  const auto large = Works(group, {.count = kSmallAndLarge[1], .memory = Memory::kShared});
  return large ? IsUsable(group) : large;
}

CONFORMANCE_TEST(GRW_1, OneNewcomer, .fewest_ranks = 2) {
  const GroupConfig entrance = Entrance(rank);
  const int last = rank.size() - 1;
  if (rank.number() == last) {
    rank.WaitForKey("nobody waited");
    EXPECT_TRUE(WorksWith(Join(entrance), rank, Range(0, rank.size())));
    return;
  }
  const Group parent = Listening(rank, last, entrance);
  EXPECT_TRUE(!parent.Admit()) << "admit gave a group, though nobody waited";
  parent.Barrier();
  rank.SetKey("nobody waited");
  const Group grown = AdmitUntil(rank.size(), rank, parent);
  EXPECT_TRUE(WorksWith(grown, rank, Range(0, rank.size())));
  EXPECT_EQ(parent.Translate(last - 1, grown), last - 1) << "a member translates wrongly";
  EXPECT_EQ(grown.Translate(last, parent), std::nullopt) << "a newcomer translates to a member";
}

// The newcomers outnumber the one member, and come before it listens.
CONFORMANCE_TEST(GRW_1, SeveralNewcomers, .fewest_ranks = 3) {
  const GroupConfig entrance = Entrance(rank);
  const Group grown =
      rank.number() == 0 ? Listening(rank, 1, entrance) : Join(entrance, rank.number());
  const Group full = AdmitUntil(rank.size(), rank, grown);
  EXPECT_TRUE(WorksWith(full ? full : grown, rank, Range(0, rank.size())));
}

// The test's last rank is the replacement.
void Replace(Rank& rank, int victim, const GroupConfig& first, const GroupConfig& entrance) {
  const int size = rank.size() - 1;
  std::vector<int32_t> members = Range(0, size);
  members[victim] = size;
  if (rank.number() == size) {
    rank.WaitForKey("shrunk");
    EXPECT_TRUE(WorksWith(Join(entrance, victim), rank, members));
    return;
  }
  Group group = Group::Create(Placing(first, rank.number(), size));
  Listen(group, entrance);
  ASSERT_TRUE(WorksWith(group, rank, Range(0, size)));
  rank.SetKey("ready " + std::to_string(rank.number()));
  if (rank.number() == victim) {
    for (int other = 0; other < size; ++other) rank.WaitForKey("ready " + std::to_string(other));
    rank.Die();
  }
  EXPECT_TRUE(FailsWith([&] { group.Barrier(); }, PLAIT_ERROR_PEER_LOST));
  group = group.Shrink();
  rank.SetKey("shrunk");
  EXPECT_TRUE(WorksWith(AdmitUntil(size, rank, group), rank, members));
}

CONFORMANCE_TEST(GRW_2, ReplacementTakesTheLostNumber, .fewest_ranks = 3) {
  Replace(rank, (rank.size() - 1) / 2, rank.config(), Entrance(rank));
}

CONFORMANCE_TEST(GRW_2, ReplacementOfRankZeroAndItsStore, .fewest_ranks = 3) {
  const GroupConfig served = AtAPort(rank);
  // Otherwise no member is left to serve that address.
  Replace(rank, 0, served, RankZeroHasANeighbor(rank) ? served : rank.config());
}

// One side has had more groups and calls than the other.
CONFORMANCE_TEST(GRW_3, TwoGroupsMerge, .fewest_ranks = 2) {
  const GroupConfig entrance = Entrance(rank);
  const int half = rank.size() / 2;
  if (rank.number() < half) {
    const Group parent = Listening(rank, half, entrance);
    EXPECT_TRUE(WorksWith(AdmitUntil(rank.size(), rank, parent), rank, Range(0, rank.size())));
    return;
  }
  GroupConfig own = Placing(rank.config(), rank.number() - half, rank.size() - half);
  own.name = "other";
  const Group parent = Group::Create(own).Split(0, 0);
  ASSERT_TRUE(WorksWith(parent, rank, Range(half, rank.size())));
  GroupConfig target = Placing(entrance, 0, 0);
  target.name = "world";
  const Group merged = parent.Merge(target);
  EXPECT_TRUE(WorksWith(merged, rank, Range(0, rank.size())));
  EXPECT_EQ(parent.Translate(0, merged), half) << "a merging rank translates wrongly";
}

// The last rank is the newcomer, and dies that long after the members have seen it wait.
void LoseANewcomer(Rank& rank, std::optional<std::chrono::microseconds> into_admission) {
  const GroupConfig entrance = Entrance(rank);
  const int last = rank.size() - 1;
  if (rank.number() == last) {
    [[maybe_unused]] const auto joining =
        std::async(std::launch::async, [&] { return Join(entrance); });
    for (int member = 0; member < last; ++member) rank.WaitForKey("seen " + std::to_string(member));
    std::this_thread::sleep_for(into_admission.value_or(0us));
    rank.Die();
  }
  const Group parent = Listening(rank, last, entrance);
  AwaitNewcomers(rank, parent, 1);
  parent.Barrier();
  rank.SetKey("seen " + std::to_string(rank.number()));
  while (!into_admission && parent.Waiting() != 0) std::this_thread::sleep_for(1ms);
  Group next = parent.Admit();
  EXPECT_TRUE(into_admission || !next) << "admit gave a group for a newcomer that had died";
  if (next && next.size() > last) {
    // It lived to be a member.
    EXPECT_TRUE(FailsWith([&] { next.Barrier(); }, PLAIT_ERROR_PEER_LOST, {Named(last) + " died"}));
    next = next.Shrink();
  }
  EXPECT_TRUE(WorksWith(next ? next : parent, rank, Range(0, last)));
}

CONFORMANCE_TEST(GRW_4, NewcomerDiesWhileItWaits, .fewest_ranks = 2, .most_ranks = 3) {
  LoseANewcomer(rank, std::nullopt);
}
CONFORMANCE_TEST(GRW_4, NewcomerDiesWhileItIsAdmitted, .fewest_ranks = 2) {
  LoseANewcomer(rank, 500us + Scramble(rank.seed(), rank.size()) % 2000 * 1us);
}

// A message with one peer and tag is pending in the old group while another passes in the new.
CONFORMANCE_TEST(GRW_5, OldGroupFinishesWhatIsPending, .needs = kTagged, .fewest_ranks = 3,
                 .most_ranks = 3) {
  const GroupConfig entrance = Entrance(rank);
  const int self = rank.number();
  if (self == 2) {
    EXPECT_TRUE(IsUsable(Join(entrance)));
    return;
  }
  const Group parent = Listening(rank, 2, entrance);
  const Message late = self == 0 ? Message::To(0, 1, kMiB, 7) : Message::From(1, 0, kMiB, 7);
  std::optional<Request> pending;
  if (self == 0) pending = parent.Post(late.op());
  const Group grown = AdmitUntil(3, rank, parent);
  EXPECT_TRUE(IsUsable(grown));
  pending ? void(pending->Wait()) : void(parent.Run(late.op()));
  EXPECT_TRUE(late.Verify()) << "in the group that admitted";
}

// The process comes back with a past of its own, and at another rank.
CONFORMANCE_TEST(GRW_6, RankThatLeftJoinsAgain, .fewest_ranks = 2) {
  const GroupConfig entrance = rank.config();
  Group group = Listening(rank, rank.size(), entrance);
  rank.StoreBarrier("used");
  std::vector<int32_t> members = Range(1, rank.size());
  members.push_back(0);
  if (rank.number() == 0) {
    group = Group(nullptr);
    rank.WaitForKey("shrunk");
    group = Join(entrance, rank.size());
  } else {
    EXPECT_TRUE(FailsWith([&] { group.Barrier(); }, PLAIT_ERROR_PEER_LOST, {"rank 0 left"}));
    group = group.Shrink();
    rank.SetKey("shrunk");
    group = AdmitUntil(rank.size(), rank, group);
  }
  EXPECT_TRUE(WorksWith(group, rank, members));
}

}  // namespace
}  // namespace plait::conformance
