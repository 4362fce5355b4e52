// The newcomers' side of growing a group: one process that joins, or a group that merges.
// admission.cc has the members' side.
#include <algorithm>
#include <utility>

#include "core/abi/guard.h"
#include "core/group/group.h"
#include "core/group/world.h"
#include "core/growth/admission_client.h"
#include "core/membership/socket_mesh.h"
#include "core/os/process.h"
#include "core/rendezvous/launcher_pipe.h"
#include "core/text/hash.h"

namespace plait::core {

// Takes one process of a party as far as an offer. The party's first rank talks to the server, and
// passes each frame on, so that all take the same steps.
class Applicant {
 public:
  // `party` and `parent` are null for a process by itself.
  Applicant(const plait_group_config& given, const JoinPoint& point, int wanted, Deadline deadline,
            Bootstrap* party, Group* parent)
      : point(point), given_(given), wanted_(wanted), party_(party), parent_(parent) {
    if (party != nullptr && party->rank() != 0) return;
    client_.emplace(point, wanted, deadline, [party] {
      if (party != nullptr) party->Check();
    });
  }

  Offer AwaitOffer() {
    for (;;) {
      const std::string frame = Gather(client_ ? client_->Receive() : "").front();
      Reader reader(frame);
      const auto kind = reader.Number<ToParty>();
      if (kind == ToParty::kWelcome) {
        OnWelcome(Welcome::Decode(reader));
      } else if (kind == ToParty::kListen && config) {
        OnListen(Address::OfInterface(reader.Bytes()));
      } else if (kind == ToParty::kOffer && mesh) {
        if (client_) client_->Disconnect();
        return Offer::Decode(reader);
      } else {
        Reader::Malformed();
      }
    }
  }

  // Returns once a member has said that the group stands.
  std::unique_ptr<Group> SetUp(const Offer& offer) {
    std::unique_ptr<Group> group =
        Group::FromOffer(*config, offer, std::exchange(mesh, nullptr), point, parent_);
    const Group::Interruptible interruptible(parent_, *group->membership_, PLAIT_ERROR_PEER_LOST);
    group->membership_->AwaitAdmission(After(offer.timeout_ms));
    return group;
  }

  JoinPoint point;  // With the job's launch and secret, once those are known.
  std::optional<GroupConfig> config;
  std::shared_ptr<SocketMesh> mesh;

 private:
  std::vector<std::string> Gather(const std::string& blob) const {
    return party_ != nullptr ? party_->Allgather(blob) : std::vector{blob};
  }

  void OnWelcome(const Welcome& welcome) {
    mesh.reset();
    if (parent_ == nullptr) {
      CheckSameJob(welcome);
      CheckNumberIsFree(welcome);
    } else if (welcome.group_id == parent_->membership_->id()) {
      Fail(PLAIT_ERROR_INVALID, "it is this very group that listens there");
    }
    config = GroupConfig::ForNewcomer(given_, welcome.terms,
                                      parent_ != nullptr ? &parent_->config_ : nullptr);
    point.lineage = welcome.lineage;
    point.launch = welcome.launch;
    point.secret = SecretOf(config->options.Number("auth") != 0, point.launch);
    point.Locate();
    config->origin = std::make_shared<Origin>(point.launch, std::string(OrEmpty(given_.rendezvous)),
                                              point.store, point.store != nullptr);
    // Nobody counts as waiting until the whole party has loaded its backend.
    const std::vector<std::string> servers =
        Gather(client_ ? client_->record().address.ToString() : "");
    const int size = static_cast<int>(servers.size());
    point.NoteServer(Address::Parse(servers.front()));
    if (!client_) return;
    const AdmissionRecord& record = client_->record();
    const bool spans_hosts = parent_ != nullptr &&
                             !Address::OfInterface(parent_->membership_->mesh()->host()).loopback();
    if (spans_hosts && record.address.loopback()) {
      Fail(PLAIT_ERROR_UNAVAILABLE, "that group listens on loopback, and this one spans hosts; ",
           "give it the option interface=, or a tcp:// address that other hosts can reach");
    }
    if (config->backend->name() == "shm" && (spans_hosts || !client_->is_local())) {
      Fail(PLAIT_ERROR_UNAVAILABLE,
           "the group's backend is shm, which takes only processes of its ",
           "own host and user; start the job on auto");
    }
    const bool is_remote = !record.address.loopback() && record.host != HostIdentity();
    if (is_remote) HostToReach(record.address);
    client_->Send(
        Encode(FromParty::kReady, size - 1, parent_ != nullptr, spans_hosts || is_remote));
    client_->ExplainWait(welcome.holder.empty()
                             ? "the group listens, but its members have not admitted this process"
                             : Cat("rank ", wanted_, " does not respond, but is still a member"));
  }

  void CheckSameJob(const Welcome& welcome) const {
    if (!IsAnotherJob(own_launch_, welcome.launch)) return;
    Fail(PLAIT_ERROR_MISMATCH, "another job listens there: its id is ",
         Quote(welcome.launch.job_id), ", and this process's is ", Quote(own_launch_.job_id),
         "; to join it all the same, set PLAIT_JOB_ID to its id");
  }

  // A member that has died may not be known as dead yet. One that answers is not.
  void CheckNumberIsFree(const Welcome& welcome) const {
    if (welcome.holder.empty()) return;
    Link holder(Address::Parse(welcome.holder), MeshCredentials(welcome.mesh_id, point.secret));
    if (!holder.AwaitHandshake(Clock::now() + kNewcomerReplyWait)) return;
    Fail(PLAIT_ERROR_MISMATCH, "rank ", wanted_, " is a running member, at ", welcome.holder,
         "; ask for a lost rank, or for any (PLAIT_ANY_RANK in C, \"any\" in Python)");
  }

  Address HostToReach(const Address& members) const {
    if (members.loopback()) return members;
    const std::string_view interface = config->options.Text("interface");
    if (interface.empty()) return Address::RouteTo(members.host_port());
    const Address chosen = Address::OfInterface(interface);
    if (chosen.loopback()) {
      Fail(PLAIT_ERROR_INVALID, "this process is set to listen on loopback, but the group is at ",
           members.host_port().host, "; give interface= a network that they share");
    }
    return chosen;
  }

  void OnListen(const Address& members) {
    mesh = std::make_shared<SocketMesh>(HostToReach(members));
    const std::vector<std::string> addresses = Gather(mesh->address().ToString());
    if (!client_) return;
    std::vector<uint64_t> identities;
    for (int rank = 0; rank < std::ssize(addresses); ++rank) {
      identities.push_back(parent_ != nullptr ? parent_->membership_->IdentityOf(rank)
                                              : RandomId());
    }
    client_->Send(Encode(FromParty::kAddresses, addresses, identities));
    client_->StayForOffer();
  }

  const plait_group_config& given_;
  const Launch own_launch_ = point.launch;
  const int wanted_;
  Bootstrap* const party_;
  Group* const parent_;
  std::optional<AdmissionClient> client_;
};

std::unique_ptr<Group> Group::Join(const plait_group_config& given, std::shared_ptr<Store> store) {
  GroupConfig::CheckForNewcomer(given);
  const uint64_t timeout_ms = GroupConfig::StartTimeout(given);
  const JoinPoint point = JoinPointToJoinAt(given, std::move(store), NewcomerLaunchOf(given));
  return WithPrefix(
      Cat("cannot join group ", Quote(point.name), " at ", point.ToString(), ": "), [&] {
        const ClockKeeper clock_keeper;
        RaiseDescriptorLimit();
        TellLauncher("waiting");
        Applicant applicant(given, point, point.launch.place.rank, Deadline::In(timeout_ms),
                            nullptr, nullptr);
        std::string earlier;
        for (int attempt = 1, timeouts = 0;; ++attempt) {
          const Offer offer = WithPrefix(earlier, [&] { return applicant.AwaitOffer(); });
          try {
            std::unique_ptr<Group> group = applicant.SetUp(offer);
            group->KeepListening(applicant.point);
            TellLauncher("member");
            return group;
          } catch (const Error& error) {
            // Each try costs the members a new group, and a timeout costs them far more.
            const bool may_pass =
                error.status() == PLAIT_ERROR_TIMEOUT
                    ? ++timeouts < kMaxJoinTimeouts
                    : error.status() == PLAIT_ERROR_PEER_LOST || offer.parties > 1;
            if (!may_pass || attempt == kMaxJoinAttempts) throw;
            earlier = Cat("an admission failed (", error.what(), "), and then: ");
          }
        }
      });
}

std::unique_ptr<Group> Group::Merge(const plait_group_config& given, std::shared_ptr<Store> store) {
  const std::string prefix = Cat(engine_->ErrorPrefix(), "cannot merge: ");
  const MutexLock succession_lock(succession_mutex_);
  uint64_t timeout_ms = 0;
  const JoinPoint point = engine_->Validate(Engine::kOneCollective, [&] {
    return WithPrefix(prefix, [&] {
      CheckNotSucceeded();
      if (given.rank != 0 || given.size != 0) {
        Fail(PLAIT_ERROR_INVALID, "a merge takes no rank or size; leave them zero");
      }
      GroupConfig::CheckForNewcomer(given);
      timeout_ms = GroupConfig::StartTimeout(given, &config_);
      return JoinPointToJoinAt(given, std::move(store), config_.origin->launch, &config_);
    });
  });
  const Deadline deadline = Deadline::In(timeout_ms);
  const uint64_t sequence =
      RunOwn(Form::kMerge, {.kind = PLAIT_BARRIER, .timeout_ms = deadline.timeout_ms});
  try {
    Membership members(membership_->mesh(), Mix(Mix(membership_->id(), Hash("merge")), sequence),
                       membership_->members());
    // At the deadline rank 0 knows best what is missing.
    Bootstrap party(members, deadline.Plus(kMergeReportWait), membership_.get());
    Applicant applicant(given, point, PLAIT_ANY_RANK, deadline, &party, this);
    Offer offer;
    try {
      const Interruptible interruptible(this, members, PLAIT_ERROR_ABORTED);
      offer = applicant.AwaitOffer();
      members.Finished(0);
    } catch (...) {
      party.Abort(CurrentError());
      throw;
    }

    Cause failure{PLAIT_ERROR_PEER_LOST, "another member could not finish merging"};
    try {
      Propose(applicant.SetUp(offer));
    } catch (...) {
      failure.message = Cat("the merge broke off, since ", CurrentError().what());
    }
    ThrowIfAborted();
    // Just long enough for a member that waits out the offer: the other group is in its next call.
    const Time latest = Deadline::In(offer.timeout_ms).Plus(kNewcomerReplyWait).at;
    const std::vector<int> survivors = Survivors(TimeoutUntil(latest), Quorum::kHalfIfReady);
    ThrowIfAborted();
    if (std::unique_ptr<Group> merged = ConcludeTrial(survivors)) return merged;
    engine_->Abort(failure);
    Fail(failure.status, failure.message, "; shrink this group to go on with it");
  } catch (const Error& error) {
    Fail(error.status(), prefix, error.what());
  }
}

}  // namespace plait::core
