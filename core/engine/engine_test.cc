// The parts together, as rank 0 of 3, over a plugin and a mesh that the test drives.
#include "core/engine/engine.h"

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include <gtest/gtest.h>

#include "core/membership/test_mesh.h"
#include "core/transport/test_plugin.h"

namespace plait::core {
namespace {

constexpr uint64_t kIsolating = PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_PEER_ISOLATION;

// Gives its tasks back only when the test says so.
struct Plugin : TestPlugin {
  Plugin(uint64_t capabilities, bool cancels) {
    table.capabilities = capabilities;
    table.fail_peer = [](plait_transport* self, int32_t peer) {
      static_cast<Plugin&>(Of(self)).failed_peers.push_back(peer);
    };
    if (cancels) table.cancel = [](plait_transport*, const plait_task* task) { GiveBack(task); };
  }
  static void GiveBack(const plait_task* task) {
    Task::Of(task).Complete({.status = PLAIT_ERROR_ABORTED, .peer = -1});
  }

  std::vector<int> failed_peers;
};

class Rig {
 public:
  Rig(uint64_t capabilities, bool cancels) : plugin(capabilities, cancels) {
    table = plugin.table;
    table.supports = nullptr;
    backend_.emplace([](const plait_host*) -> const plait_plugin* { return &table; }, "");
    Transports transports;
    transports.Adopt(kMain, plugin.Open());
    engine = Engine::Make(*backend_, transports, {}, job.world[0],
                          {.name = "test", .timeout_ms = PLAIT_NO_TIMEOUT});
  }
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig() {
    for (Request& request : requests_) {
      if (request.held) Plugin::GiveBack(&request.view);
    }
    engine->Close();
  }

  Request& Post(plait_kind kind, int peer) {
    const plait_op op{.struct_size = sizeof(plait_op), .kind = kind, .peer = peer};
    Request& request = requests_.emplace_back();
    engine->Submit({{&op}}, {{&request}});
    return request;
  }
  void TimeOut(Request& request) {
    engine->SetTimeout(request, 0);
    Advance();
  }
  void Advance() const { engine->Advance(Clock::now()); }

  Plugin plugin;
  TestJob job{3};
  std::shared_ptr<Engine> engine;

 private:
  static inline plait_plugin table;
  std::optional<Backend> backend_;
  std::deque<Request> requests_;
};

TEST(Failure, TakesOneReceiveIfThePluginCanCancelIt) {
  Rig rig(kIsolating, true);
  Request& late = rig.Post(PLAIT_RECV, 1);
  const Request& same_peer = rig.Post(PLAIT_SEND, 1);
  rig.TimeOut(late);
  EXPECT_EQ(late.Report(nullptr), PLAIT_ERROR_TIMEOUT);
  EXPECT_EQ(same_peer.state, State::kPosted);
  EXPECT_TRUE(rig.plugin.failed_peers.empty());
}

TEST(Failure, TakesOnePeerOtherwise) {
  Rig rig(kIsolating, false);
  Request& late = rig.Post(PLAIT_RECV, 1);
  const Request& same_peer = rig.Post(PLAIT_SEND, 1);
  const Request& other_peer = rig.Post(PLAIT_SEND, 2);
  rig.TimeOut(late);
  EXPECT_EQ(rig.plugin.failed_peers, std::vector{1});
  EXPECT_EQ(same_peer.state, State::kFailing);
  EXPECT_EQ(other_peer.state, State::kPosted);
  EXPECT_EQ(rig.Post(PLAIT_SEND, 1).Report(nullptr), PLAIT_ERROR_TIMEOUT);
  rig.job.Deliver();
  EXPECT_TRUE(
      rig.job.world[1]->Read([](const EventLog& log) { return log.PointToPointCause(1, 0); }));
}

TEST(Failure, TakesTheGroupWithoutPeerIsolation) {
  Rig rig(PLAIT_CAPABILITY_TAGGED, false);
  Request& late = rig.Post(PLAIT_RECV, 1);
  const Request& other_peer = rig.Post(PLAIT_SEND, 2);
  rig.TimeOut(late);
  EXPECT_TRUE(rig.plugin.aborted);
  EXPECT_EQ(other_peer.state, State::kFailing);
}

TEST(Failure, EndsARequestOnlyOnceThePluginLetsGo) {
  Rig rig(kIsolating, false);
  Request& given_back = rig.Post(PLAIT_SEND, 1);
  Request& already_done = rig.Post(PLAIT_SEND, 2);
  const Request& to_self = rig.Post(PLAIT_RECV, 0);
  rig.engine->Abort({PLAIT_ERROR_ABORTED, "enough"});
  EXPECT_EQ(to_self.Report(nullptr), PLAIT_ERROR_ABORTED);
  EXPECT_EQ(given_back.Report(nullptr), PLAIT_PENDING);
  Plugin::GiveBack(&given_back.view);
  Plugin::Succeed(&already_done.view);
  rig.Advance();
  EXPECT_TRUE(given_back.message.ends_with("enough"));
  EXPECT_EQ(already_done.Report(nullptr), PLAIT_OK);
}

TEST(Failure, ALostPeerWaitsForTheMeshToExplainIt) {
  Rig rig(kIsolating, false);
  Request& send = rig.Post(PLAIT_SEND, 1);
  send.Complete({.status = PLAIT_ERROR_PEER_LOST, .peer = 1, .message = "reset"});
  rig.job.Lose(1, 0);
  rig.Advance();
  EXPECT_NE(send.message.find("rank 1 died"), std::string::npos) << send.message;
}

}  // namespace
}  // namespace plait::core
