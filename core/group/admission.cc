// The members' side of growing a group. joining.cc has the newcomers' side, and succession.cc the
// agreement that both end in.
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
    plan.selection.members = reader.List([&] { return MemberNumber::Decode(reader); });
    while (!reader.rest().empty()) {
      plan.selection.newcomers.push_back(
          {MemberNumber::Decode(reader), std::string(reader.Bytes()), reader.Number()});
    }
    return plan;
  }
  std::string Text() const {
    std::string text = Encode(job_id, key, selection.parties, selection.host, selection.members);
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
  std::ranges::sort(everyone, {}, [](const Entrant& each) { return each.number.value; });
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
    if (point_) {
      // So a replacement, whose group listens from the start, may run the same code as the others.
      const bool is_default = given.store == nullptr && Trim(OrEmpty(given.rendezvous)).empty() &&
                              Trim(OrEmpty(given.name)).empty();
      if (is_default || (point.name == point_->name && point.ToString() == point_->ToString()))
        return;
      Fail(PLAIT_ERROR_INVALID, "it already listens at ", point_->ToString(), " as ",
           Quote(point_->name));
    }
    point.Locate();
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

void Group::StopListening() {
  const MutexLock lock(mutex_);
  listener_.reset();
}

std::optional<JoinPoint> Group::point() {
  const Notice notice = membership_->LastNotice();
  const MutexLock lock(mutex_);
  if (point_ && notice.version != 0) {
    point_->NoteServer(AdmissionRecord::Decode(notice.record).address);
  }
  return point_;
}

int Group::Waiting(uint64_t patience_ms) const {
  return membership_->AwaitWaiting(patience_ms == 0 ? Time() : After(patience_ms));
}

std::unique_ptr<Group> Group::Admit(uint64_t timeout_ms) {
  const MutexLock succession_lock(succession_mutex_);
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
  try {
    std::unique_ptr<Group> trial = SetUpWithNewcomers(server, sequence, timeout_ms);
    if (!trial) return nullptr;
    Propose(std::move(trial));
  } catch (...) {
    const Error error = CurrentError();
    if (rank() == 0)
      Warn(Cat(engine_->ErrorPrefix(), "admitted nobody. In the larger group, ", error.what()));
  }
  listener.reset();
  try {
    // After an abort the caller expects no group from this call, but from a shrink.
    ThrowIfAborted();
    // A healthy member may still be waiting for a newcomer that has stopped.
    const uint64_t patience_ms = timeout_ms + std::min(config_.timeout_ms, UINT64_MAX - timeout_ms);
    std::vector<int> survivors = Survivors(patience_ms);
    ThrowIfAborted();
    std::unique_ptr<Group> next = ConcludeTrial(survivors);
    if (!next) next = GroupOfSurvivors(config_, std::move(survivors));
    has_successor_ = true;
    return next;
  } catch (const Error& error) {
    Fail(error.status(), engine_->ErrorPrefix(), "cannot admit: ", error.what());
  }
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
    const Interruptible interruptible(this, members, PLAIT_ERROR_ABORTED);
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
      entrants.push_back(
          {plan.selection.members.at(member), std::move(address), membership_->IdentityOf(member)});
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
  return FromOffer(config_.ForGrowth(), offer, mesh, *point(), this);
}

}  // namespace plait::core
