#include "core/group/group.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/abi/guard.h"
#include "core/engine/wait.h"
#include "core/group/world.h"
#include "core/membership/survivors.h"
#include "core/text/hash.h"

namespace plait::core {
namespace {

std::shared_ptr<Membership> MembershipOf(const Membership& parent, std::span<const int32_t> ranks,
                                         uint64_t id) {
  std::vector<int> members;
  for (const int rank : ranks) members.push_back(parent.members()[rank]);
  const auto rank = std::ranges::find(ranks, parent.rank()) - ranks.begin();
  // The mesh keeps id 0 for itself.
  return std::make_shared<Membership>(parent.mesh(), id | 1, std::move(members), rank);
}

uint64_t ChildId(uint64_t seed, std::span<const int32_t> ranks, uint64_t made_before) {
  return Mix(std::accumulate(ranks.begin(), ranks.end(), seed, Mix), made_before);
}

std::string NameSubgroup(const std::string& parent, std::span<const int32_t> ranks) {
  constexpr size_t kShown = 8;
  return Cat(parent, "[", Join(ranks.first(std::min(ranks.size(), kShown)), ","),
             ranks.size() > kShown ? ",...]" : "]");
}

template <typename Function>
auto WithPrefix(const std::string& prefix, Function function) {
  try {
    return function();
  } catch (const Error& error) {
    Fail(error.status(), prefix, error.what());
  }
}

}  // namespace

std::unique_ptr<Group> Group::Create(const plait_group_config& config,
                                     std::shared_ptr<Store> store) {
  GroupConfig blueprint = GroupConfig::ForWorld(config);
  const Launch launch = LaunchOf(config);
  if (store && !Trim(OrEmpty(config.rendezvous)).empty()) {
    Fail(PLAIT_ERROR_INVALID, "both a store and the rendezvous ", Quote(config.rendezvous),
         " are given; pass one");
  }
  const std::string prefix =
      Cat("cannot create group ", Quote(blueprint.name), " on rank ", launch.place.rank, ": ");
  return WithPrefix(prefix, [&] {
    const ClockKeeper clock_keeper;
    const Deadline deadline = Deadline::In(blueprint.timeout_ms);
    std::shared_ptr<Membership> membership =
        JoinWorld(config, launch, std::move(store), deadline, blueprint);
    return std::make_unique<Group>(std::move(blueprint), std::move(membership), deadline);
  });
}

Group::Group(GroupConfig blueprint, std::shared_ptr<Membership> membership,
             const Deadline& deadline)
    : blueprint_(std::move(blueprint)),
      membership_(std::move(membership)),
      engine_(blueprint_.Build(membership_, deadline)) {
  membership_->AwaitSentinels();
  // Groups made from this one choose anew, unless they too are sure to be on one host.
  if (&backend() == blueprint_.backend->near()) blueprint_.backend = &backend();
}

Group::~Group() {
  Guard([&] { engine_->Close(); });
}

uint64_t Group::NextChildId(uint64_t seed, std::span<const int32_t> ranks) {
  const std::lock_guard lock(mutex_);
  return ChildId(seed, ranks, children_made_[ChildId(seed, ranks, 0)]++);
}

std::unique_ptr<Group> Group::MakeSubgroup(GroupConfig blueprint, std::span<const int32_t> ranks,
                                           uint64_t id) const {
  const std::shared_ptr<Membership> membership = MembershipOf(*membership_, ranks, id);
  const Deadline deadline = Deadline::In(blueprint.timeout_ms);
  membership->SetParent(membership_.get());
  auto group = WithPrefix(
      Cat("cannot create group ", Quote(blueprint.name), " on its rank ", membership->rank(), ": "),
      [&] { return std::make_unique<Group>(std::move(blueprint), membership, deadline); });
  membership->SetParent(nullptr);
  return group;
}

std::unique_ptr<Group> Group::Subgroup(std::span<const int32_t> ranks,
                                       const plait_group_config& config) {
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
  const std::string name = NameSubgroup(blueprint_.name, ranks);
  if (!listed[rank()]) {
    Fail(PLAIT_ERROR_NOT_MEMBER, prefix, "this rank is not a member of ", name,
         "; only members create a subgroup");
  }
  GroupConfig blueprint = blueprint_.ForChild(config, name);
  const uint64_t id = NextChildId(Mix(~membership_->id(), Hash(Trim(OrEmpty(config.name)))), ranks);
  return MakeSubgroup(std::move(blueprint), ranks, id);
}

std::unique_ptr<Group> Group::Split(int32_t color, int32_t key, const plait_group_config& config) {
  GroupConfig blueprint = engine_->Validate(Engine::kOneCollective, [&] {
    if (color < 0 && color != PLAIT_NO_COLOR) {
      Fail(PLAIT_ERROR_INVALID, engine_->ErrorPrefix(), "the color ", color,
           " is negative; use 0 or above, or PLAIT_NO_COLOR");
    }
    return blueprint_.ForChild(config, Cat(blueprint_.name, "/color ", color));
  });

  struct Choice {
    int32_t color;
    int32_t key;
  };
  const Choice own{color, key};
  std::vector<Choice> choices(size());
  const plait_op allgather{.struct_size = sizeof(plait_op),
                           .kind = PLAIT_ALLGATHER,
                           .input = &own,
                           .output = choices.data(),
                           .count = sizeof(Choice),
                           .timeout_ms = blueprint.timeout_ms};
  Request request;
  request.form = Form::kSplit;
  Await(*engine_, {request}, engine_->Submit({{&allgather}}, {{&request}}));
  if (request.result.status != PLAIT_OK) {
    Fail(request.result.status, "cannot split ", request.message);
  }
  if (color == PLAIT_NO_COLOR) return nullptr;

  std::vector<int32_t> ranks;
  for (int member = 0; member < size(); ++member) {
    if (choices[member].color == color) ranks.push_back(member);
  }
  std::ranges::stable_sort(ranks, {}, [&](int member) { return choices[member].key; });
  const uint64_t id =
      Mix(Mix(Mix(membership_->id(), Hash("split")), request.call().sequence), color);
  return MakeSubgroup(std::move(blueprint), ranks, id);
}

std::unique_ptr<Group> Group::Shrink(const plait_group_config& config) {
  const GroupConfig blueprint = blueprint_.ForChild(config, blueprint_.name);
  engine_->Abandon();
  return WithPrefix(Cat(engine_->ErrorPrefix(), "cannot shrink: "), [&] {
    // A rank that is lost while the new group is being built leaves that group to be shrunk in
    // turn. Members that had finished building it do the same when they next use it.
    for (std::shared_ptr<Membership> membership = membership_;;) {
      const std::vector<int> survivors = AgreeOnSurvivors(*membership, blueprint.timeout_ms);
      const uint64_t seed = Mix(membership->id(), Hash("shrink"));
      membership = MembershipOf(
          *membership, survivors,
          membership == membership_ ? NextChildId(seed, survivors) : ChildId(seed, survivors, 0));
      try {
        return std::make_unique<Group>(blueprint, membership, Deadline::In(blueprint.timeout_ms));
      } catch (const Error& error) {
        const bool lost = error.status() == PLAIT_ERROR_PEER_LOST;
        if (!lost || !membership->Read([](const EventLog& log) { return log.AnyGone(); })) throw;
      }
    }
  });
}

std::vector<int> Group::LostRanks() const {
  return membership_->Read([](const EventLog& log) { return log.Lost(Clock::now()); });
}

std::string Group::Key() const {
  return Sign(membership_->mesh()->key(), Encode(membership_->id()));
}

int Group::Translate(int rank, const Group& to) const {
  if (membership_->mesh() != to.membership_->mesh()) {
    Fail(PLAIT_ERROR_INVALID, "the groups ", Quote(blueprint_.name), " and ",
         Quote(to.blueprint_.name), " do not descend from the same world");
  }
  if (rank < 0 || rank >= size()) {
    Fail(PLAIT_ERROR_INVALID, engine_->ErrorPrefix(), "rank ", rank,
         " is out of range; use one from 0 to ", size() - 1);
  }
  const std::vector<int>& members = to.membership_->members();
  const auto found = std::ranges::find(members, membership_->members()[rank]);
  if (found == members.end()) {
    Fail(PLAIT_ERROR_NOT_MEMBER, "rank ", rank, " of group ", Quote(blueprint_.name),
         " is not a member of group ", Quote(to.blueprint_.name));
  }
  return static_cast<int>(found - members.begin());
}

}  // namespace plait::core
