// The control mesh over real connections. Either side makes a connection when a group first needs
// it, and makes it again if it breaks, with no message lost or repeated.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/membership/liveness.h"
#include "core/membership/mesh.h"
#include "core/membership/outbox.h"
#include "core/net/hub.h"
#include "core/rendezvous/join.h"

namespace plait::core {

inline Credentials MeshCredentials(uint64_t job, const Secret& secret) {
  return {Cat("mesh ", job), secret};
}

class SocketMesh final : public Mesh, public Hub {
 public:
  explicit SocketMesh(const Address& address) : Hub(address) {}
  ~SocketMesh() override;

  void Start(const Job& job, int rank, const Secret& secret);

  void Watch(int rank) override PLAIT_REQUIRES(mutex);
  void Send(int rank, uint64_t group, std::string_view message) override PLAIT_REQUIRES(mutex);
  void Flush(MutexLock& lock) override PLAIT_REQUIRES(mutex) { AwaitFlush(lock); }
  bool IsConnected(int rank) const override PLAIT_REQUIRES(mutex);
  bool HasAnswered(int rank) const override PLAIT_REQUIRES(mutex);
  bool CanProveDeath(int rank) const override PLAIT_REQUIRES(mutex);
  void HideExitFrom(int rank) override PLAIT_REQUIRES(mutex);

 private:
  // A frame begins with one of these.
  enum class Frame : uint8_t {
    // The sender's rank, and whether it had lost every link. The first frame each way on a link
    // that carries messages.
    kHello,
    kSentinel,  // The sender's rank and the kind. The only frame each way on a sentinel.
    kMessage,   // An acknowledgement, the message's number, its group, and the message.
    kAcknowledgement,
  };
  struct Peer {
    std::vector<LinkId> links;  // Messages go on the first.
    std::array<LinkId, kSentinels.size()> sentinels{};
    Outbox outbox;
    Inbox inbox;
    Liveness liveness;
    PeerState reported = PeerState::kAlive;
    std::string why_lost;
    bool has_answered = false;
    bool over_tcp = false;
    Time redial_at = kNever;
    Clock::duration sentinel_pause{};
    Time sentinels_at;  // When a missing sentinel may be dialed again.
  };
  struct LinkInfo {
    int rank;
    std::optional<Sentinel> sentinel;
    bool answered = false;
  };

  void OnFrame(LinkId link, std::string_view frame) override PLAIT_REQUIRES(mutex);
  void OnClose(LinkId id, const Link& link) override PLAIT_REQUIRES(mutex);
  Time OnTick(Time now) override PLAIT_REQUIRES(mutex);
  void OnHello(LinkId link, int rank, bool is_redial) PLAIT_REQUIRES(mutex);
  void OnSentinel(LinkId link, int rank, Sentinel sentinel) PLAIT_REQUIRES(mutex);
  LinkId DialPeer(int rank) PLAIT_REQUIRES(mutex) {
    return Dial(Address::Parse(job_.addresses[rank]));
  }
  void AddLink(int rank, LinkId link, bool is_redial = false) PLAIT_REQUIRES(mutex);
  void AddSentinel(int rank, Sentinel sentinel, LinkId link) PLAIT_REQUIRES(mutex);
  void Resend(const Peer& peer) PLAIT_REQUIRES(mutex);
  Time UpdatePeer(int rank, Peer& peer, Time now) PLAIT_REQUIRES(mutex);

  std::map<int, Peer> peers_ PLAIT_GUARDED_BY(mutex);  // Only those that either side has dialed.
  std::map<LinkId, LinkInfo> links_ PLAIT_GUARDED_BY(mutex);
  std::set<int> exit_hidden_from_ PLAIT_GUARDED_BY(mutex);
  std::set<int> needs_update_ PLAIT_GUARDED_BY(mutex);  // Peers to dial, or to decide about.
};

}  // namespace plait::core
