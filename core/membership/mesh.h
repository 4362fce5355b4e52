// The control mesh: this process's connections to the other ranks of its job, shared by a world and
// all the groups made from it. A connection is made when a group first needs it, by either side,
// and made again if it breaks, with no message lost or repeated. The mesh needs neither the store
// nor a plugin. Here ranks are numbered within the job.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/membership/liveness.h"
#include "core/membership/outbox.h"
#include "core/net/hub.h"
#include "core/rendezvous/join.h"

namespace plait::core {

class Mesh final : Hub::Handler {
 public:
  // One group's end of the mesh. Called with the lock held.
  class Channel {
   public:
    virtual void OnMessage(int sender, std::string_view message) = 0;
    // A rank that was unreachable may later prove dead. `why` explains the former.
    virtual void OnLoss(int rank, Fate fate, const std::string& why) = 0;
    // Returns when it next wants to run.
    virtual Time OnTick(Time now) = 0;

   protected:
    ~Channel() = default;
  };

  explicit Mesh(const Address& address) : hub_(address) {}
  ~Mesh() { hub_.Stop(); }

  void Start(const Job& job, int rank, const Secret& secret);
  Hub& hub() { return hub_; }
  const std::string& key() const { return key_; }

  // The rest need the hub's lock.

  // Delivers what came before it.
  void Attach(uint64_t group, Channel& channel);
  // `farewell` is the answer to whoever still writes to it.
  void Detach(uint64_t group, std::string farewell);
  // Also starts to watch `rank`.
  void Send(int rank, uint64_t group, std::string_view message);
  void Watch(int rank);
  bool Linked(int rank) const;
  // Whether it has ever answered.
  bool Met(int rank) const;
  // Denies `rank` the proof of this process's end. For a rank that this one may go on without: it
  // may never hear so, and would take a later exit as leave to go on alone.
  void HideExitFrom(int rank);
  // Whether this process would have proof of its death.
  bool CanProveDeath(int rank) const;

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
    Fate reported = Fate::kAlive;
    std::string why_lost;
    bool met = false;
    bool over_tcp = false;
    Time redial_at = kNever;
    Clock::duration sentinel_pause{};
    Time sentinels_at;  // When the next may be dialed.
  };
  struct LinkInfo {
    int rank;
    std::optional<Sentinel> sentinel;
    bool answered = false;
  };
  struct Detached {
    uint64_t group;
    std::string farewell;
    std::set<int> answered{};
  };
  struct Early {
    uint64_t group;
    int sender;
    std::string message;
  };

  void OnFrame(LinkId link, std::string_view frame) override;
  void OnEnd(LinkId id, const Link& link) override;
  Time OnTick(Time now) override;
  void OnHello(LinkId link, int rank, bool is_redial);
  void OnSentinel(LinkId link, int rank, Sentinel sentinel);
  void Deliver(int sender, uint64_t group, std::string_view message);
  LinkId Dial(int rank);
  void Adopt(int rank, LinkId link, bool is_redial = false);
  void Resend(const Peer& peer);
  void AdoptSentinel(int rank, Sentinel sentinel, LinkId link);
  Time Tend(int rank, Peer& peer, Time now);

  int rank_ = 0;
  std::string key_;
  std::vector<std::string> addresses_;
  std::map<int, Peer> peers_;  // Those that either side has dialed.
  std::map<LinkId, LinkInfo> links_;
  std::set<int> exit_hidden_from_;
  std::set<int> unsettled_;  // Peers with something to dial or to decide.
  std::map<uint64_t, Channel*> channels_;
  std::deque<Early> early_;
  std::deque<Detached> detached_;
  Hub hub_;
};

}  // namespace plait::core
