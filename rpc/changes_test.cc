// The parts of a change of members, in the cases that only a race brings about in a whole agent.
#include <algorithm>

#include "rpc/roster.h"
#include "rpc/router.h"
#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::rpc::detail {
namespace {

using namespace plait::testing;
using namespace std::chrono_literals;

struct Inbox final : Transport::Listener {
  void Deliver(int32_t peer, Packet packet) override {
    heads.push_back(std::to_string(peer) + ": " + packet.head);
  }
  void OnPeerLost(int32_t /*peer*/, const Error& why) override { ADD_FAILURE() << why.what(); }
  void DestroyOffPoller(std::shared_ptr<void> garbage) override { kept = std::move(garbage); }

  std::vector<std::string> heads;
  std::shared_ptr<void> kept;
};

TEST(Router, DrainsARouteThatOnlyTheOtherWorkerSwitchedTo) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const auto route = [&] { return Route{world.Split(0, 0), {7, 9}}; };
    const auto packet = [](const std::string& head) {
      constexpr uint64_t kBytes = 4 << 20;
      return Packet{head, {{AllocateBlob(kBytes), kBytes}}};
    };
    Router router(route(), [] {});
    Inbox inbox;
    router.Start();
    Route second = route();
    Route third = route();
    if (config.rank == 0) {
      router.Send(9, packet("first"));
      router.Switch(std::move(second), {});
      router.Send(9, packet("second"));
      router.Switch(std::move(third), {});
      router.Send(9, packet("third"));
    } else {
      std::vector<Route> skipped;
      skipped.push_back(std::move(second));
      router.Switch(std::move(third), std::move(skipped));
    }
    const size_t expected = config.rank == 0 ? 0 : 3;
    for (const auto deadline = Deadline(20s);
         router.routes() > 1 || inbox.heads.size() < expected;) {
      ASSERT_LT(Deadline(), deadline) << router.routes() << " routes are left";
      router.Wait(1);
      router.Process(inbox);
      inbox.kept.reset();
    }
    std::ranges::sort(inbox.heads);
    if (config.rank == 1) {
      EXPECT_EQ(inbox.heads, (std::vector<std::string>{"7: first", "7: second", "7: third"}));
    }
    world.Barrier();
  }));
}

TEST(Roster, AMemberKeepsItsNameAndOneOfTwoNewcomersGetsTheirs) {
  EXPECT_TRUE(RunRanks(4, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const std::array standings{Standing::OfNewcomer("old", 1), Standing::OfNewcomer("new", 2),
                               Standing::OfNewcomer("new", 3), Standing{{4, 0, "old"}, 10, 6}};
    const auto exchange = [&] { return ExchangeRoster(world, standings[config.rank], 20s); };
    if (config.rank % 2 == 0) {
      EXPECT_TRUE(FailsWith(exchange, PLAIT_ERROR_MISMATCH, {"is in use"}));
    } else {
      const Roster roster = exchange().value_or(Roster{});
      ASSERT_EQ(roster.members.size(), 2U);
      EXPECT_EQ(std::tuple(roster.members[0].number, roster.members[0].id), std::tuple(6, 2));
      EXPECT_EQ(roster.members[1].number, 4);
      EXPECT_EQ(std::tuple(roster.epoch, roster.next_number), std::tuple(11U, 7));
    }
    // With no member left, another process may have started the job anew.
    EXPECT_FALSE(ExchangeRoster(world, Standing::OfNewcomer("w", config.rank), 20s));
  }));
}

TEST(Directory, ForgetsOldDeparturesButNotWhoHasTheirNamesNow) {
  Directory directory;
  const Error died(PLAIT_ERROR_PEER_LOST, "it died");
  directory.Add({{0, 0, "back"}}, 1);
  directory.MarkLost(0, died);
  directory.Add({{1, 0, "back"}}, 2);
  for (int32_t number = 2; number < 1000; ++number) {
    directory.Add({{1, 0, "back"}, {number, number, std::to_string(number)}}, number + 1);
    directory.MarkLost(number, died);
  }
  EXPECT_EQ(directory.Find(0), nullptr);
  EXPECT_TRUE(directory.is_lost(0));
  EXPECT_EQ(directory.NumberOf(directory.IdOf("back")), 1);
  EXPECT_TRUE(FailsWith([&] { directory.IdOf("2"); }, PLAIT_ERROR_NOT_FOUND, {"among back"}));
  EXPECT_TRUE(FailsWith([&] { directory.IdOf("999"); }, PLAIT_ERROR_NOT_FOUND, {"it died"}));
}

}  // namespace
}  // namespace plait::rpc::detail
