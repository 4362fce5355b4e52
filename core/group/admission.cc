// The members' side of growing a group. joining.cc has the newcomers' side.
//
// The members set the larger group up on trial, and then agree as in a shrink. If every survivor
// had finished setting it up, all go on in it, and tell the newcomers so. Otherwise all go on in a
// group of the survivors. So newcomers have no vote until they are in, and a member that calls
// shrink at the same time ends up with the rest.
#include <algorithm>
#include <utility>

#include "core/abi/guard.h"
#include "core/group/group.h"
#include "core/group/world.h"
#include "core/membership/socket_mesh.h"
#include "core/os/process.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

// What rank 0 tells the other members, from which each makes the same Offer.
struct Plan {
  static Plan Decode(std::string_view text) {
    Reader reader(text);
    Plan plan{reader.Number(),
              std::string(reader.Bytes()),
              {.parties = reader.Number<int>(), .host = std::string(reader.Bytes())}};
    while (!reader.rest().empty()) {
      plan.selection.newcomers.push_back(
          {reader.Number<int>(), std::string(reader.Bytes()), reader.Number()});
    }
    return plan;
  }
  std::string Text() const {
    std::string text = Encode(job_id, key, selection.parties, selection.host);
    for (const Entrant& each : selection.newcomers) {
      text += Encode(each.number, each.address, each.identity);
    }
    return text;
  }

  uint64_t job_id;
  std::string key;
  AdmissionServer::Selection selection;
};

Offer MakeOffer(const Plan& plan, std::vector<Entrant> everyone, int epoch, uint64_t timeout_ms) {
  std::ranges::copy(plan.selection.newcomers, std::back_inserter(everyone));
  std::ranges::sort(everyone, {}, &Entrant::number);
  Offer offer{.job = {.id = plan.job_id, .key = plan.key},
              .epoch = epoch,
              .parties = plan.selection.parties,
              .timeout_ms = timeout_ms};
  for (Entrant& each : everyone) {
    offer.job.addresses.push_back(std::move(each.address));
    offer.job.identities.push_back(each.identity);
    offer.numbers.push_back(each.number);
  }
  return offer;
}

}  // namespace

void Group::Listen(const plait_group_config& given, std::shared_ptr<Store> store) {
  WithPrefix(Cat(engine_->ErrorPrefix(), "cannot listen: "), [&] {
    CheckNotSucceeded();
    JoinPoint point = JoinPointToListenAt(given, std::move(store), config_);
    point.lineage = membership_->id();
    const MutexLock lock(mutex_);
    if (point_) Fail(PLAIT_ERROR_INVALID, "it already listens at ", point_->ToString());
    OpenListener(point, /*checked=*/true);
    point_ = std::move(point);
  });
}

void Group::KeepListening(std::optional<JoinPoint> point) {
  const MutexLock lock(mutex_);
  point_ = std::move(point);
  try {
    if (point_) OpenListener(*point_, /*checked=*/false);
  } catch (const std::exception& error) {
    Warn(Cat(engine_->ErrorPrefix(), "cannot listen for newcomers: ", error.what()));
  }
}

void Group::OpenListener(const JoinPoint& point, bool checked) {
  listener_ = std::make_shared<Listener>(point, membership_, numbers_, config_.ForGrowth().Terms(),
                                         config_.options.Text("interface"), checked);
}

std::optional<JoinPoint> Group::StopListening() {
  const MutexLock lock(mutex_);
  listener_.reset();
  if (const Notice notice = membership_->LastNotice(); point_ && notice.version != 0) {
    point_->NoteServer(AdmissionRecord::Decode(notice.record).address);
  }
  return point_;
}

int Group::Waiting(uint64_t patience_ms) const {
  return membership_->AwaitWaiting(patience_ms == 0 ? Time() : After(patience_ms));
}

std::unique_ptr<Group> Group::Admit(uint64_t timeout_ms) {
  std::shared_ptr<Listener> listener;
  engine_->Validate(Engine::kOneCollective, [&] {
    MutexLock lock(mutex_);
    listener = listener_;
    const bool listens = point_.has_value();
    lock.unlock();
    if (listener && listens) return;
    WithPrefix(Cat(engine_->ErrorPrefix(), "cannot admit: "), [&] {
      CheckNotSucceeded();
      if (!listens)
        Fail(PLAIT_ERROR_INVALID, "it does not listen; call listen on every rank first");
    });
  });
  AdmissionServer* const server = listener ? listener->server() : nullptr;
  const int32_t own = server != nullptr ? Waiting(0) : 0;
  int32_t waiting = 0;
  const uint64_t sequence = RunOwn(Form::kAdmit, {.kind = PLAIT_ALLREDUCE,
                                                  .input = &own,
                                                  .output = &waiting,
                                                  .count = 1,
                                                  .type = PLAIT_INT32});
  if (waiting == 0) return nullptr;

  if (timeout_ms == 0) timeout_ms = std::min<uint64_t>(config_.timeout_ms, kAdmissionTimeout / 1ms);
  return WithPrefix(Cat(engine_->ErrorPrefix(), "cannot admit: "), [&]() -> std::unique_ptr<Group> {
    std::unique_ptr<Group> grown;
    try {
      grown = SetUpWithNewcomers(server, sequence, timeout_ms);
      if (!grown) return nullptr;
      membership_->Announce(Event::Kind::kReadyToGrow, PLAIT_OK, "");
    } catch (...) {
      grown.reset();
      const Error error = CurrentError();
      if (rank() == 0) Warn(Cat(engine_->ErrorPrefix(), "admitted nobody, since ", error.what()));
    }
    listener.reset();
    const std::optional<JoinPoint> point = StopListening();
    const std::vector<int> survivors = AgreeOnSurvivors(*membership_, config_.timeout_ms);
    if (!AllReadyToGrow(survivors)) {
      grown.reset();
      return GroupOfSurvivors(config_, survivors);
    }
    grown->membership_->AnnounceAdmission();
    grown->KeepListening(point);
    return grown;
  });
}

std::unique_ptr<Group> Group::SetUpWithNewcomers(AdmissionServer* server, uint64_t sequence,
                                                 uint64_t timeout_ms) {
  Membership members(membership_->mesh(), Mix(Mix(membership_->id(), Hash("admit")), sequence),
                     membership_->members());
  Bootstrap bootstrap(members, Deadline::In(config_.timeout_ms).Plus(kNewcomerReplyWait),
                      membership_.get());
  std::shared_ptr<SocketMesh> mesh;
  Offer offer;
  try {
    std::string own_plan;
    if (server != nullptr)
      own_plan = Plan{RandomId(), RandomBytes(kSignatureBytes), server->Select()}.Text();
    const Plan plan = Plan::Decode(bootstrap.Allgather(own_plan).front());
    if (plan.selection.newcomers.empty()) {
      members.Finished(0);
      return nullptr;
    }
    const Address host = Address::OfInterface(membership_->mesh()->host());
    mesh = std::make_shared<SocketMesh>(host.loopback() ? Address::OfInterface(plan.selection.host)
                                                        : host);
    std::vector<Entrant> entrants;
    for (std::string& address : bootstrap.Allgather(mesh->address().ToString())) {
      const int member = static_cast<int>(entrants.size());
      entrants.push_back({numbers_[member], std::move(address), membership_->IdentityOf(member)});
    }
    members.Finished(0);
    offer = MakeOffer(plan, std::move(entrants), membership_->epoch() + 1, timeout_ms);
  } catch (...) {
    const Error error = CurrentError();
    bootstrap.Abort(error);
    // Members that heard of no newcomer have returned, and must be brought to shrink.
    engine_->Abort({error.status(), error.what()});
    throw;
  }
  if (server != nullptr) server->SendOffer(offer);
  MutexLock lock(mutex_);
  const Secret secret = point_->secret;
  lock.unlock();
  return FromOffer(config_.ForGrowth(), offer, mesh, secret);
}

std::unique_ptr<Group> Group::FromOffer(GroupConfig config, const Offer& offer,
                                        const std::shared_ptr<SocketMesh>& mesh,
                                        const Secret& secret) {
  const std::vector<std::string>& addresses = offer.job.addresses;
  const auto own = std::ranges::find(addresses, mesh->address().ToString());
  if (own == addresses.end()) Reader::Malformed();
  const int rank = static_cast<int>(own - addresses.begin());
  if (config.device.local_rank < 0) config.device.local_rank = LocalRank(offer.job, rank);
  auto group = std::make_unique<Group>(std::move(config),
                                       StartJob(mesh, offer.job, rank, secret, offer.epoch),
                                       Deadline::In(offer.timeout_ms));
  group->numbers_ = offer.numbers;
  return group;
}

bool Group::AllReadyToGrow(std::span<const int> ranks) const {
  return membership_->Read([&](const EventLog& log) {
    return std::ranges::all_of(
        ranks, [&](int member) { return log.Find(Event::Kind::kReadyToGrow, member) != nullptr; });
  });
}

void Group::CheckNotSucceeded() const {
  if (membership_->Read([&](const EventLog& log) {
        return log.Find(Event::Kind::kProposal, rank()) != nullptr;
      })) {
    Fail(PLAIT_ERROR_INVALID, "this group has been succeeded; use the one that shrink, admit or ",
         "merge gave");
  }
}

}  // namespace plait::core
