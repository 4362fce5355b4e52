// A group: its members, its backend, and the ways to make one.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/engine/engine.h"
#include "core/group/group_config.h"
#include "core/store/store.h"

namespace plait::core {

class Group {
 public:
  // `store` is the one that the config names, if it does.
  static std::unique_ptr<Group> Create(const plait_group_config& config,
                                       std::shared_ptr<Store> store);
  Group(GroupConfig blueprint, std::shared_ptr<Membership> membership, const Deadline& deadline);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  std::unique_ptr<Group> Subgroup(std::span<const int32_t> ranks, const plait_group_config& config);
  // Null for no color.
  std::unique_ptr<Group> Split(int32_t color, int32_t key, const plait_group_config& config);
  std::unique_ptr<Group> Shrink(const plait_group_config& config);
  std::vector<int> LostRanks() const;
  // PLAIT_KEY_BYTES long.
  std::string Key() const;
  int Translate(int rank, const Group& to) const;

  int rank() const { return membership_->rank(); }
  int size() const { return membership_->size(); }
  int DeviceOf(const plait_memory_provider* provider) const {
    return blueprint_.device.Among(provider);
  }
  const Backend& backend() const { return engine_->backend(); }
  const std::shared_ptr<Engine>& engine() const { return engine_; }

 private:
  // The same on each member, though only the members make the call.
  uint64_t NextChildId(uint64_t seed, std::span<const int32_t> ranks);
  std::unique_ptr<Group> MakeSubgroup(GroupConfig blueprint, std::span<const int32_t> ranks,
                                      uint64_t id) const;

  GroupConfig blueprint_;
  std::shared_ptr<Membership> membership_;
  std::shared_ptr<Engine> engine_;
  std::mutex mutex_;
  // How often each child has been made, by the id of its first making.
  std::map<uint64_t, uint64_t> children_made_;
};

}  // namespace plait::core
