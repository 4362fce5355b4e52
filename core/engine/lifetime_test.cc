// Callbacks, destruction and exit, in the orders that programs really use.
#include <atomic>
#include <cstdlib>
#include <future>
#include <thread>

#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::testing {
namespace {

using namespace std::chrono_literals;

Op WithCallback(Op op, std::function<void()>& callback) {
  op.callback_context = &callback;
  op.callback = [](void* context, const plait_result*) {
    (*static_cast<std::function<void()>*>(context))();
  };
  return op;
}

TEST(Deadlines, APendingRequestTakesANewOne) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    int value = 0;
    Request finished = world.Post(Recv(&value, 1, 0).Tag(1));
    Request shortened = world.Post(Recv(&value, 1, 0).Tag(2));
    auto sleeper = std::async(std::launch::async, [&] {
      return FailsWith([&] { shortened.Wait(); }, PLAIT_ERROR_TIMEOUT, {"after 20 ms"});
    });
    shortened.SetTimeout(20ms);
    EXPECT_TRUE(sleeper.get());
    const int sent = 7;
    world.Run(Send(&sent, 1, 0).Tag(1));
    finished.SetTimeout(1ms);
    finished.Wait();
    EXPECT_EQ(value, 7);
    EXPECT_EQ(plait_request_set_timeout(nullptr, 1), PLAIT_ERROR_INVALID);
  }));
}

TEST(Callbacks, LongChainNeedsNoStack) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    std::promise<void> finished;
    int left = 100000;
    std::function<void()> next;
    const Group world = Group::Create(config);
    next = [&] {
      --left == 0 ? finished.set_value() : void(world.Post(WithCallback(Op(PLAIT_BARRIER), next)));
    };
    next();
    finished.get_future().wait();
  }));
}

TEST(Callbacks, DestroyWaitsForOneThatIsRunningAndRefusesItsPost) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    std::optional<Group> world = Group::Create(config);
    plait_group* const handle = world->get();
    std::promise<void> entered;
    std::atomic<bool> returned = false;
    std::function<void()> callback = [&] {
      entered.set_value();
      const Op barrier(PLAIT_BARRIER);
      while (plait_group_run(handle, &barrier, nullptr) == PLAIT_OK) std::this_thread::yield();
      EXPECT_TRUE(Mentions(plait_error_message(), {"being destroyed"}));
      returned = true;
    };
    const Op op = WithCallback(Op(PLAIT_BARRIER), callback);
    plait_request* request = nullptr;
    auto poster = std::async(std::launch::async, plait_group_post, handle, &op, &request);
    entered.get_future().wait();
    world.reset();
    EXPECT_TRUE(returned);
    EXPECT_EQ(poster.get(), PLAIT_OK);
    plait_request_destroy(request);
  }));
}

TEST(Requests, AreLimitedInNumber) {
  EXPECT_TRUE(RunRanks(1, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    const Op receive = Recv<int>(nullptr, 0, 0);
    Request pending = world.Post(receive);
    const std::vector<const plait_op*> batch(1 << 20, &receive);
    std::vector<plait_request*> requests(batch.size());
    EXPECT_EQ(plait_group_post_batch(world.get(), batch.data(), batch.size(), requests.data()),
              PLAIT_ERROR_LIMIT);
    world.Run(Send<int>(nullptr, 0, 0));
    pending.Wait();
  }));
}

TEST(Exit, HandlersMayUseAGroupAndGetErrors) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    static plait_group* world = nullptr;
    // Before the first group, so that it runs after anything that creating one registers.
    std::atexit([] {
      const Op barrier(PLAIT_BARRIER);
      const Op bad(0);
      const bool right = plait_group_run(world, &barrier, nullptr) == PLAIT_OK &&
                         plait_group_run(world, &bad, nullptr) == PLAIT_ERROR_INVALID &&
                         Mentions(plait_error_message(), {"unknown kind"});
      if (!right) std::_Exit(1);
    });
    static const auto* const kept = new Group(Group::Create(config));
    world = kept->get();
  }));
}

TEST(Exit, WithASendPendingIsALossToAnySource) {
  EXPECT_TRUE(RunRanks(3, [](const GroupConfig& config) {
    const Group world = Group::Create(config);
    std::vector<char> data(1 << 20);
    if (config.rank == 0) const Request abandoned = world.Post(Send(data.data(), data.size(), 1));
    world.Barrier();
    if (config.rank == 0) std::exit(0);
    EXPECT_TRUE(FailsWith([&] { world.Barrier(); }, PLAIT_ERROR_PEER_LOST, {"rank 0 exited"}));
    if (config.rank == 2) return void(world.Run(Recv(data.data(), 1, 1)));
    EXPECT_TRUE(FailsWith([&] { world.Run(Recv(data.data(), data.size(), PLAIT_ANY_SOURCE)); },
                          PLAIT_ERROR_PEER_LOST, {"rank 0 exited with sends unfinished"}));
    world.Run(Send(data.data(), 1, 2));
  }));
}

}  // namespace
}  // namespace plait::testing
