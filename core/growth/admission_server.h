// Holds the parties that wait to join a group, on its rank 0, and tells the members how many
// processes that is. protocol.h has the exchange.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/growth/numbers.h"
#include "core/growth/protocol.h"
#include "core/membership/membership.h"
#include "core/net/hub.h"

namespace plait::core {

// One process of a group that is being set up.
struct Entrant {
  MemberNumber number;
  std::string address;
  uint64_t identity;
};

class AdmissionServer final : Hub {
 public:
  // `numbers` are the members'.
  AdmissionServer(const Address& host, const Secret& secret, std::shared_ptr<Membership> membership,
                  std::vector<MemberNumber> numbers, Welcome welcome);
  ~AdmissionServer() { Stop(); }

  const AdmissionRecord& record() const { return record_; }

  struct Selection {
    std::vector<MemberNumber> members;
    std::vector<Entrant> newcomers;
    int parties = 0;
    std::string host;  // Where members that are on loopback listen next.
  };
  // Asks the waiting parties to listen, and takes those that answer at once.
  Selection Select() PLAIT_EXCLUDES(mutex);
  // To the parties that were selected.
  void SendOffer(const Offer& offer) PLAIT_EXCLUDES(mutex);

 private:
  enum class Stage : uint8_t { kLoading, kReady, kAsked, kAnswered };
  struct Party {
    NumberRequest request;
    Stage stage = Stage::kLoading;
    bool needs_network = false;
    std::vector<std::string> addresses{};
    std::vector<uint64_t> identities{};
  };

  void OnFrame(LinkId link, std::string_view frame) override PLAIT_REQUIRES(mutex);
  void OnClose(LinkId id, const Link& link) override PLAIT_REQUIRES(mutex);
  void SendWelcome(LinkId link, int wanted) PLAIT_REQUIRES(mutex);
  // The parties at `stage` that can have their numbers, each with its first. Also gives the numbers
  // that the members would then have.
  std::map<LinkId, MemberNumber> Admissible(Stage stage,
                                            std::vector<MemberNumber>* members = nullptr) const
      PLAIT_REQUIRES(mutex);
  void TellMembers() PLAIT_REQUIRES(mutex);

  const std::shared_ptr<Membership> membership_;
  const std::vector<MemberNumber> numbers_;
  const Welcome welcome_;
  const AdmissionRecord record_;
  std::map<LinkId, Party> parties_ PLAIT_GUARDED_BY(mutex);  // In the order of their coming.
  int told_waiting_ PLAIT_GUARDED_BY(mutex) = -1;
};

}  // namespace plait::core
