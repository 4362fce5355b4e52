// A worker acts on nothing that a member did not send, whatever its backend delivers.
#include "rpc/signer.h"

#include <algorithm>

#include <sodium.h>

#include "rpc/transport.h"
#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"
#include "testing/plugins/wrapper.h"
#include "testing/rpc/test_worker.h"

namespace plait::rpc::detail {
namespace {

using namespace plait::testing;

TEST(SipHash, IsLibsodiums) {
  ASSERT_GE(sodium_init(), 0);
  for (size_t bytes = 0; bytes < 600; ++bytes) {
    Bits128 key{};
    Bits128 expected{};
    std::vector<uint8_t> message(bytes + 1);
    randombytes_buf(&key, sizeof(key));
    randombytes_buf(message.data(), bytes);
    crypto_shorthash_siphashx24(reinterpret_cast<uint8_t*>(&expected), message.data(), bytes,
                                reinterpret_cast<uint8_t*>(&key));
    ASSERT_EQ(SipHash(key, {reinterpret_cast<char*>(message.data()), bytes}), expected) << bytes;
  }
}

std::string Signed(Signer& signer, int32_t peer, std::string bytes) {
  signer.Sign(peer, bytes);
  return bytes;
}

TEST(Signer, TakesEachMessageOnceInAnyOrder) {
  Signer sender({1}, 0, 2);
  Signer receiver({1}, 1, 2);
  const std::vector messages{Signed(sender, 1, "0"), Signed(sender, 1, "1"), Signed(sender, 1, "2"),
                             Signed(sender, 1, "3")};
  for (const int i : {2, 0, 3, 1}) {
    EXPECT_EQ(receiver.Verify(0, messages[i]), std::to_string(i));
    EXPECT_FALSE(receiver.Verify(0, messages[i]));
  }
}

TEST(Signer, RefusesAnyChangeAndAnyOtherRoute) {
  Signer sender({1}, 0, 3);
  const std::string message = Signed(sender, 1, "a message");
  Signer receiver({1}, 1, 3);
  for (size_t bit = 0; bit < 8 * message.size(); ++bit) {
    std::string altered = message;
    altered[bit / 8] = static_cast<char>(altered[bit / 8] ^ 1 << bit % 8);
    EXPECT_FALSE(receiver.Verify(0, altered)) << bit;
    EXPECT_FALSE(receiver.Verify(0, message.substr(0, bit / 8))) << bit;
  }
  EXPECT_FALSE(receiver.Verify(2, message));
  EXPECT_FALSE(sender.Verify(1, message));
  EXPECT_FALSE(Signer({1}, 2, 3).Verify(0, message));
  for (size_t byte = 0; byte < PLAIT_KEY_BYTES; ++byte) {
    GroupKey other{1};
    other[byte] ^= 2;
    EXPECT_FALSE(Signer(other, 1, 3).Verify(0, message)) << byte;
  }
  EXPECT_EQ(receiver.Verify(0, message), "a message");
}

// The example backend, on which `meddle` gets each message that arrives with kMark in it.
constexpr std::string_view kMark = "marked";
std::function<void(std::span<char> message, char* mark)> meddle;

const plait_plugin* MeddlingEntry(const plait_host* host) {
  static const plait_host* const core = host;
  static plait_plugin table =
      *WrapExample(host, [](const plait_task* task, const plait_outcome* outcome) {
         if (meddle && task->kind == PLAIT_RECV && (!outcome || outcome->status == PLAIT_OK)) {
           const uint64_t room = task->count * task->element_bytes;
           const std::span message(static_cast<char*>(task->output),
                                   outcome ? std::min(outcome->bytes, room) : room);
           const auto mark = std::ranges::search(message, kMark);
           if (!mark.empty()) meddle(message, mark.data());
         }
         core->complete(task, outcome);
       }).inner;
  table.name = "meddling";
  return &table;
}

Group MeddledGroup(GroupConfig config) {
  Check(plait_backend_register(MeddlingEntry));
  config.backend = "meddling";
  return Group::Create(config);
}

// Rank 0 makes the calls, and only the last is meddled with.
void ExpectLastCallRefused(const std::vector<std::string>& calls, const decltype(meddle)& how) {
  EXPECT_TRUE(RunRanks(2, [&](const GroupConfig& config) {
    if (config.rank == 1) meddle = how;
    std::atomic<size_t> runs = 0;
    const auto count = [&](const Message& /*given*/, const Reply& reply) {
      ++runs;
      reply.Send(Message{});
    };
    std::optional<Reply> held;
    const auto hold = [&](const Message& /*given*/, const Reply& reply) { held = reply; };
    Agent agent(std::to_string(config.rank), MeddledGroup(config),
                {{{"count", count}, {"hold", hold}}});
    if (config.rank == 1) {
      EXPECT_TRUE(
          FailsWith([&] { agent.Call(0, "hold", {}).Wait(); }, PLAIT_ERROR_SYSTEM, {"forged"}));
      agent.Stop();
      EXPECT_EQ(runs, calls.size() - 1);
      return;
    }
    for (size_t i = 0; i + 1 < calls.size(); ++i) agent.Call(1, "count", {calls[i]}).Wait();
    EXPECT_TRUE(FailsWith([&] { agent.Call(1, "count", {calls.back()}).Wait(); },
                          PLAIT_ERROR_ABORTED, {"in the name of rank 0 was forged"}));
  }));
}

TEST(Signer, AnAlteredCallDoesNotRun) {
  // The second is too long for an envelope, and follows it.
  for (const size_t padding : {0, 100000}) {
    ExpectLastCallRefused({"true", std::string(kMark) + std::string(padding, ' ')},
                          [](std::span<char> /*message*/, char* mark) { *mark = 'M'; });
  }
}

TEST(Signer, ARepeatedCallDoesNotRunAgain) {
  std::string first;
  ExpectLastCallRefused({"marked 1", "marked 2"}, [&](std::span<char> message, char* /*mark*/) {
    if (first.empty()) first.assign(message.begin(), message.end());
    std::ranges::copy(first, message.begin());
  });
}

// Stops the group the moment it hears of a loss, as a program whose call has failed may.
class StoppingListener final : public Transport::Listener {
 public:
  explicit StoppingListener(const Group& group) : group_(group) {}

  void Deliver(int32_t /*peer*/, Packet /*packet*/) override { ADD_FAILURE(); }
  void OnPeerLost(int32_t /*peer*/, const Error& why) override {
    if (!cause) cause = why.what();
    group_.Abort("its agent has stopped");
  }
  void DestroyOffPoller(std::shared_ptr<void> /*garbage*/) override {}

  std::optional<std::string> cause;

 private:
  const Group& group_;
};

TEST(Signer, AllLearnOfAForgeryThoughItsReceiverStopsAtOnce) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    Group group = Group::Create(config);
    if (config.rank == 0) {
      const auto forge = [&] {
        std::string bytes(64, 'x');
        group.Run(Op(PLAIT_SEND).Peer(1).Buffers(bytes.data(), nullptr, bytes.size(), PLAIT_BYTE));
        group.Run(Op(PLAIT_RECV).Peer(1).Buffers(nullptr, bytes.data(), bytes.size(), PLAIT_BYTE));
      };
      EXPECT_TRUE(FailsWith(forge, PLAIT_ERROR_ABORTED, {"in the name of rank 0 was forged"}));
      return;
    }
    Transport transport(std::move(group), [] {});
    StoppingListener listener(transport.group());
    transport.Start();
    while (!listener.cause) {
      transport.Wait(1);
      transport.Process(listener);
    }
    EXPECT_TRUE(listener.cause->starts_with("an RPC message in the name of rank 0 was forged"));
  }));
}

TEST(Signer, AnAlteredNameIsRefused) {
  EXPECT_TRUE(RunRanks(2, [&](const GroupConfig& config) {
    meddle = [](std::span<char> /*message*/, char* mark) { *mark = 'M'; };
    const std::string name = std::string(kMark) + std::to_string(config.rank);
    EXPECT_TRUE(FailsWith([&] { Agent(name, MeddledGroup(config), {}); }, PLAIT_ERROR_SYSTEM,
                          {"does not bear its signature"}));
  }));
}

}  // namespace
}  // namespace plait::rpc::detail
