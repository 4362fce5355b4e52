#include "core/group/group.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/abi/guard.h"
#include "core/group/world.h"
#include "core/net/secret.h"
#include "core/net/wire.h"
#include "core/os/process.h"
#include "core/progress/wait.h"
#include "core/rendezvous/launcher_pipe.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

uint64_t ChildId(uint64_t seed, std::span<const int32_t> ranks, uint64_t made_before) {
  return Mix(std::accumulate(ranks.begin(), ranks.end(), seed, Mix), made_before);
}

std::string NameSubgroup(const std::string& parent, std::span<const int32_t> ranks) {
  constexpr size_t kShown = 8;
  return Cat(parent, "[", Join(ranks.first(std::min(ranks.size(), kShown)), ","),
             ranks.size() > kShown ? ",...]" : "]");
}

}  // namespace

std::unique_ptr<Group> Group::Create(const plait_group_config& given,
                                     std::shared_ptr<Store> store) {
  GroupConfig config = GroupConfig::ForWorld(given);
  const Launch launch = LaunchOf(given);
  CheckOneRendezvous(given, store.get());
  const std::string prefix =
      Cat("cannot create group ", Quote(config.name), " on rank ", launch.place.rank, ": ");
  return WithPrefix(prefix, [&] {
    const ClockKeeper clock_keeper;
    const Deadline deadline = Deadline::In(GroupConfig::StartTimeout(given));
    std::shared_ptr<Membership> membership =
        JoinWorld(given, launch, std::move(store), deadline, config);
    auto group = std::make_unique<Group>(std::move(config), std::move(membership), deadline);
    // A replacement may make a group by itself, to set its model up before it joins.
    if (group->size() > 1 || !IsReplacement()) TellLauncher("member");
    return group;
  });
}

Group::Group(GroupConfig config, std::shared_ptr<Membership> membership, const Deadline& deadline,
             const Membership* parent)
    : config_(std::move(config)), membership_(std::move(membership)) {
  for (int rank = 0; rank < size(); ++rank) numbers_.push_back({rank});
  Bootstrap bootstrap(*membership_, deadline, parent);
  engine_ = config_.Build(membership_, bootstrap);
  membership_->AwaitSentinels();
  // Groups made from this one choose anew, unless they too are sure to be on one host.
  if (&backend() == config_.backend->intra_host()) config_.backend = &backend();
}

Group::~Group() {
  Guard([&] { StopListening(); });
  Guard([&] { engine_->Close(); });
}

uint64_t Group::RunOwn(Form form, plait_op op) {
  op.struct_size = sizeof(op);
  Request request;
  request.form = form;
  Await(*engine_, {request.visible_state}, engine_->Submit({{&op}}, {{&request}}));
  if (request.result.status != PLAIT_OK) {
    Fail(request.result.status, form == Form::kSplit ? "cannot split " : "", request.message);
  }
  return request.call().sequence;
}

uint64_t Group::NextChildId(uint64_t seed, std::span<const int32_t> ranks) {
  const MutexLock lock(mutex_);
  return ChildId(seed, ranks, children_made_[ChildId(seed, ranks, 0)]++);
}

std::unique_ptr<Group> Group::MakeSubgroup(GroupConfig config, std::span<const int32_t> ranks,
                                           uint64_t id) const {
  const auto membership =
      std::make_shared<Membership>(membership_->mesh(), id, membership_->JobRanks(ranks));
  const Deadline deadline = Deadline::In(config.timeout_ms);
  return WithPrefix(
      Cat("cannot create group ", Quote(config.name), " on its rank ", membership->rank(), ": "),
      [&] {
        return std::make_unique<Group>(std::move(config), membership, deadline, membership_.get());
      });
}

std::unique_ptr<Group> Group::Subgroup(std::span<const int32_t> ranks,
                                       const plait_group_config& given) {
  const std::string prefix = engine_->ErrorPrefix();
  std::vector<bool> listed(size());
  for (const int member : ranks) {
    if (member < 0 || member >= size()) {
      Fail(PLAIT_ERROR_INVALID, prefix, "the subgroup's member ", member,
           " is out of range; use ranks from 0 to ", size() - 1);
    }
    if (listed[member]) {
      Fail(PLAIT_ERROR_INVALID, prefix, "the subgroup lists rank ", member, " twice; list it once");
    }
    listed[member] = true;
  }
  const std::string name = NameSubgroup(config_.name, ranks);
  if (!listed[rank()]) {
    Fail(PLAIT_ERROR_NOT_MEMBER, prefix, "this rank is not a member of ", name,
         "; only members create a subgroup");
  }
  GroupConfig config = config_.ForChild(given, name);
  const uint64_t id = NextChildId(Mix(~membership_->id(), Hash(Trim(OrEmpty(given.name)))), ranks);
  return MakeSubgroup(std::move(config), ranks, id);
}

std::unique_ptr<Group> Group::Split(int32_t color, int32_t key, const plait_group_config& given) {
  GroupConfig config = engine_->Validate(Engine::kOneCollective, [&] {
    if (color < 0 && color != PLAIT_NO_COLOR) {
      Fail(PLAIT_ERROR_INVALID, engine_->ErrorPrefix(), "the color ", color,
           " is negative; use 0 or above, or PLAIT_NO_COLOR");
    }
    return config_.ForChild(given, Cat(config_.name, "/color ", color));
  });

  struct Choice {
    int32_t color;
    int32_t key;
  };
  const Choice own{color, key};
  std::vector<Choice> choices(size());
  const uint64_t sequence = RunOwn(Form::kSplit, {.kind = PLAIT_ALLGATHER,
                                                  .input = &own,
                                                  .output = choices.data(),
                                                  .count = sizeof(Choice),
                                                  .timeout_ms = config.timeout_ms});
  if (color == PLAIT_NO_COLOR) return nullptr;

  std::vector<int32_t> ranks;
  for (int member = 0; member < size(); ++member) {
    if (choices[member].color == color) ranks.push_back(member);
  }
  std::ranges::stable_sort(ranks, {}, [&](int member) { return choices[member].key; });
  const uint64_t id = Mix(Mix(Mix(membership_->id(), Hash("split")), sequence), color);
  return MakeSubgroup(std::move(config), ranks, id);
}

std::vector<int> Group::LostRanks() const {
  return membership_->Read([](const EventLog& log) { return log.Lost(Clock::now()); });
}

std::string Group::Key() const {
  return Sign(membership_->mesh()->job().key, Encode(membership_->id()));
}

int Group::Translate(int rank, const Group& to) const {
  if (membership_->IdentityOf(this->rank()) != to.membership_->IdentityOf(to.rank())) {
    Fail(PLAIT_ERROR_INVALID, "the groups ", Quote(config_.name), " and ", Quote(to.config_.name),
         " do not descend from the same world");
  }
  if (rank < 0 || rank >= size()) {
    Fail(PLAIT_ERROR_INVALID, engine_->ErrorPrefix(), "rank ", rank,
         " is out of range; use one from 0 to ", size() - 1);
  }
  const int translated = to.membership_->Translate(*membership_, rank);
  if (translated < 0) {
    Fail(PLAIT_ERROR_NOT_MEMBER, "rank ", rank, " of group ", Quote(config_.name),
         " is not a member of group ", Quote(to.config_.name));
  }
  return translated;
}

}  // namespace plait::core
