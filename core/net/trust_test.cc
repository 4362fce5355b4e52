// Strangers at a job's own listeners, all of them on loopback.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "core/net/hub.h"
#include "core/net/wire.h"
#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::core {
namespace {

using testing::FailsWith;
using testing::RunRanks;

// Those of this very process.
std::vector<Address> Listeners() {
  std::vector<Address> addresses;
  for (int fd = 3; fd < 256; ++fd) {
    const auto option = [&](int name) {
      int value = 0;
      socklen_t length = sizeof(value);
      return getsockopt(fd, SOL_SOCKET, name, &value, &length) == 0 ? value : 0;
    };
    if (option(SO_ACCEPTCONN) == 0 || option(SO_DOMAIN) == AF_UNIX) continue;
    addresses.push_back(Address::OfSocket(Descriptor([&] { return dup(fd); })));
  }
  return addresses;
}

Descriptor Set(const Address& address, std::string_view bytes) {
  Descriptor socket = address.Dial();
  EXPECT_TRUE(AwaitReady(socket.get(), POLLOUT, After(30000)));
  EXPECT_EQ(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), std::ssize(bytes));
  return socket;
}

bool IsDropped(int fd) {
  std::array<char, 256> ignored{};
  while (AwaitReady(fd, POLLIN, After(30000))) {
    if (recv(fd, ignored.data(), ignored.size(), 0) <= 0) return true;
  }
  return false;
}

TEST(Trust, StrangersAreDroppedAndTheJobGoesOn) {
  EXPECT_TRUE(RunRanks(2, [](const GroupConfig& config) {
    setenv("PLAIT_JOB_SECRET", "theirs", 1);
    const Secret theirs;
    setenv("PLAIT_JOB_SECRET", "ours", 1);
    Store store = Store::Serve("tcp://127.0.0.1:0");
    const Group world = Group::Create(config);
    const std::vector<Address> listeners = Listeners();
    ASSERT_EQ(listeners.size(), 2U) << "the store's and the mesh's";
    std::vector<Descriptor> silent;
    for (const Address& address : listeners) {
      ASSERT_TRUE(address.loopback()) << address.ToString();
      EXPECT_TRUE(IsDropped(Set(address, "GET / HTTP/1.0\r\n\r\n").get()));
      EXPECT_TRUE(IsDropped(Set(address, "PLAIT\n\2d" + std::string(500, '\xff')).get()));
      for (const Credentials& other_job : {Credentials{"store", theirs, {}, true}, {"mesh 1"}}) {
        Link link(address, other_job);
        EXPECT_FALSE(link.AwaitHandshake(After(30000)));
        EXPECT_TRUE(IsMismatch(link.close_reason()));
      }
      // More than a listener keeps, so the oldest goes without waiting out its time.
      const Descriptor oldest = Set(address, "");
      for (int i = 0; i < 300; ++i) silent.push_back(Set(address, ""));
      EXPECT_TRUE(AwaitReady(oldest.get(), POLLRDHUP, After(9000)));
    }
    Store::Open(store.url()).Set("still", "serving");
    world.Subgroup({1, 0}).Barrier();
  }));
}

TEST(Trust, OversizedOrMalformedFrameEndsOnlyItsConnection) {
  Store store = Store::Serve("tcp://127.0.0.1:0");
  for (const std::string& bytes : {Encode(kMaxFrameBytes + 1), Encode("too short")}) {
    Link link(Address::Parse(store.url().substr(6)), {.realm = "store", .any_address = true});
    ASSERT_TRUE(link.AwaitHandshake(After(30000)));
    ASSERT_EQ(send(link.fd(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
    EXPECT_TRUE(IsDropped(link.fd()));
  }
  EXPECT_EQ(store.Add("alive", 1), 1);
}

TEST(Trust, WrongSecretGetsAnErrorThatSaysSo) {
  setenv("PLAIT_JOB_SECRET", "ours", 1);
  const Store store = Store::Serve("tcp://127.0.0.1:0");
  unsetenv("PLAIT_JOB_SECRET");
  EXPECT_TRUE(
      FailsWith([&] { Store::Open(store.url()); }, PLAIT_ERROR_MISMATCH, {"PLAIT_JOB_SECRET"}));
}

Session Knowing(Role role, const std::string& secret) {
  Session session(role);
  session.Greet("realm");
  session.SetSecret(secret);
  return session;
}

// Returns all that the dialer sent.
std::string Converse(Session& dialer, Session& listener, std::vector<std::string>& frames) {
  std::string transcript;
  for (int turn = 0; turn < 3; ++turn) {
    dialer.Receive(std::exchange(listener.output(), {}), frames);
    transcript += dialer.output();
    listener.Receive(std::exchange(dialer.output(), {}), frames);
  }
  return transcript;
}

TEST(Handshake, CannotBeReplayedAndHidesTheSecret) {
  const std::string secret = "a secret";
  Session dialer = Knowing(Role::kDialer, secret);
  Session listener = Knowing(Role::kListener, secret);
  dialer.Send("payload");
  std::vector<std::string> frames;
  const std::string transcript = Converse(dialer, listener, frames);
  EXPECT_EQ(frames, std::vector<std::string>{"payload"});
  EXPECT_EQ(transcript.find(secret), std::string::npos);

  Session replayed = Knowing(Role::kListener, secret);
  replayed.Receive(transcript, frames);
  EXPECT_EQ(replayed.close_reason(), CloseReason::kWrongSecret);
  EXPECT_EQ(frames.size(), 1U);
}

TEST(Handshake, TellsAnImpostorNothing) {
  Session dialer = Knowing(Role::kDialer, "a secret");
  Session impostor = Knowing(Role::kListener, "a guess");
  dialer.Send("payload");
  std::vector<std::string> frames;
  EXPECT_EQ(Converse(dialer, impostor, frames).find("payload"), std::string::npos);
  EXPECT_EQ(dialer.close_reason(), CloseReason::kWrongSecret);
}

// Listens on loopback, and passes the bytes of one connection to and from `target`.
class Relay {
 public:
  explicit Relay(const Address& target) : listener_(Address::Parse("127.0.0.1:0").Bind()) {
    listen(listener_.get(), 1);
    thread_ = std::jthread([this, target] {
      ASSERT_TRUE(AwaitReady(listener_.get(), POLLIN, After(30000)));
      const Descriptor near([&] { return accept(listener_.get(), nullptr, nullptr); });
      const Descriptor far = Set(target, "");
      std::array<pollfd, 2> ends{{{near.get(), POLLIN, 0}, {far.get(), POLLIN, 0}}};
      std::array<char, 256> bytes{};
      while (poll(ends.data(), ends.size(), 30000) > 0) {
        const size_t from = ends[0].revents != 0 ? 0 : 1;
        const ssize_t got = recv(ends[from].fd, bytes.data(), bytes.size(), 0);
        if (got <= 0) return;
        send(ends[1 - from].fd, bytes.data(), got, MSG_NOSIGNAL);
      }
    });
  }
  Address address() const { return Address::OfSocket(listener_); }

 private:
  Descriptor listener_;
  std::jthread thread_;
};

TEST(Handshake, CannotBeRelayedFromAnotherAddress) {
  struct Listener final : Hub {
    explicit Listener(const Credentials& credentials) : Hub(Address::Parse("127.0.0.1:0")) {
      Start(credentials);
    }
    ~Listener() { Stop(); }
    void OnFrame(LinkId /*link*/, std::string_view /*frame*/) override {}
  };
  setenv("PLAIT_JOB_SECRET", "ours", 1);
  // A store may be reached that way, since nothing in it is trusted.
  for (const bool is_store : {true, false}) {
    const Credentials credentials{.realm = "realm", .any_address = is_store};
    const Listener hub(credentials);
    const Relay relay(hub.address());
    EXPECT_EQ(Link(relay.address(), credentials).AwaitHandshake(After(30000)), is_store);
  }
  unsetenv("PLAIT_JOB_SECRET");
}

TEST(Trust, GroupsKeyIsItsMembersAlone) {
  std::array<std::string, 2> keys;
  for (std::string& path : keys) {
    path = testing::FreshPath();
    EXPECT_TRUE(RunRanks(2, [&](const GroupConfig& config) {
      const Group world = Group::Create(config);
      auto key = world.Key();
      EXPECT_NE(world.Subgroup({0, 1}).Key(), key);
      world.Run(Broadcast(key.data(), key.size(), 0));
      EXPECT_EQ(key, world.Key());
      if (config.rank == 0) std::ofstream(path) << Join(key);
    }));
    std::getline(std::ifstream(path), path);
  }
  EXPECT_NE(keys[0], keys[1]);
}

}  // namespace
}  // namespace plait::core
