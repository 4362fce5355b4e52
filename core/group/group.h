// A group: its members, its backend, and the ways to make one.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/engine/engine.h"
#include "core/group/group_config.h"
#include "core/membership/bootstrap.h"
#include "core/store/store.h"
#include "plait/mutex.hpp"

namespace plait::core {

class Group {
 public:
  // `store` is the one that `given` names, if any.
  static std::unique_ptr<Group> Create(const plait_group_config& given,
                                       std::shared_ptr<Store> store);
  Group(GroupConfig config, std::shared_ptr<Membership> membership, const Deadline& deadline,
        const Membership* parent = nullptr);
  ~Group();

  std::unique_ptr<Group> Subgroup(std::span<const int32_t> ranks, const plait_group_config& given);
  // Null for no color.
  std::unique_ptr<Group> Split(int32_t color, int32_t key, const plait_group_config& given);
  std::unique_ptr<Group> Shrink(const plait_group_config& given);
  std::vector<int> LostRanks() const;
  // PLAIT_KEY_BYTES long.
  std::string Key() const;
  int Translate(int rank, const Group& to) const;

  int rank() const { return membership_->rank(); }
  int size() const { return membership_->size(); }
  int DeviceOf(const plait_memory_provider* provider) const {
    const int bound = engine_->bound_device();
    return (bound >= 0 ? DeviceChoice{bound} : config_.device).Resolve(provider);
  }
  const Backend& backend() const { return engine_->backend(); }
  const std::shared_ptr<Engine>& engine() const { return engine_; }

 private:
  // An id on which a child's members agree without talking, and which is new each time.
  uint64_t NextChildId(uint64_t seed, std::span<const int32_t> ranks);
  std::unique_ptr<Group> MakeSubgroup(GroupConfig config, std::span<const int32_t> ranks,
                                      uint64_t id) const;

  GroupConfig config_;
  std::shared_ptr<Membership> membership_;
  std::shared_ptr<Engine> engine_;
  Mutex mutex_;
  // How often each child has been made, keyed by the id that it had the first time.
  std::map<uint64_t, uint64_t> children_made_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::core
