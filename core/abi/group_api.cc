// The functions that make, describe and end groups.
#include <algorithm>
#include <utility>

#include "core/abi/handles.h"
#include "core/abi/sized.h"
#include "core/os/process.h"

using namespace plait::core;

namespace {

plait_group_config ReadConfig(const plait_group_config* config) {
  return config != nullptr ? ReadSized(config, "plait_group_config") : plait_group_config{};
}

plait_group_config ReadArguments(const plait_group_config* config, plait_group** out) {
  NotNull(out, "the group's out-parameter");
  return ReadConfig(config);
}

std::shared_ptr<Store> StoreOf(const plait_group_config& fields) {
  return fields.store != nullptr ? Use(fields.store, "the store").store : nullptr;
}

plait_group* HandleFor(std::unique_ptr<Group> group) {
  return group ? new plait_group{.group = std::move(group)} : nullptr;
}

template <typename Make>
plait_status MakeGroup(const plait_group_config* config, plait_group** out, Make make) {
  return Guard([&] { *out = HandleFor(make(ReadArguments(config, out))); });
}

Group& GroupOf(const plait_group* group) { return *Use(group, "the group").group; }

// For a call that is a collective of `parent`, and so uses up a number even if it is refused.
template <typename Make>
plait_status MakeTogether(plait_group* parent, const plait_group_config* config, plait_group** out,
                          Make make) {
  return Guard([&] {
    Group& whole = GroupOf(parent);
    const plait_group_config fields = whole.engine()->Validate(
        Engine::kOneCollective, [&] { return ReadArguments(config, out); });
    *out = HandleFor(make(whole, fields));
  });
}

}  // namespace

plait_status plait_group_create(const plait_group_config* config, plait_group** group) {
  return MakeGroup(config, group, [](const plait_group_config& fields) {
    return Group::Create(fields, StoreOf(fields));
  });
}

plait_status plait_group_subgroup(plait_group* parent, const int32_t* ranks, int32_t size,
                                  const plait_group_config* config, plait_group** group) {
  return MakeGroup(config, group, [&](const plait_group_config& fields) {
    if (size < 1) Fail(PLAIT_ERROR_INVALID, "the subgroup's size is ", size, "; list some ranks");
    return GroupOf(parent).Subgroup({NotNull(ranks, "ranks"), static_cast<size_t>(size)}, fields);
  });
}

plait_status plait_group_split(plait_group* parent, int32_t color, int32_t key,
                               const plait_group_config* config, plait_group** group) {
  return MakeTogether(parent, config, group, [&](Group& whole, const plait_group_config& fields) {
    return whole.Split(color, key, fields);
  });
}

plait_status plait_group_shrink(plait_group* parent, const plait_group_config* config,
                                plait_group** group) {
  return MakeGroup(config, group, [&](const plait_group_config& fields) {
    return GroupOf(parent).Shrink(fields);
  });
}

plait_status plait_group_listen(plait_group* group, const plait_group_config* config) {
  return Guard([&] {
    const plait_group_config fields = ReadConfig(config);
    GroupOf(group).Listen(fields, StoreOf(fields));
  });
}

plait_status plait_group_join(const plait_group_config* config, plait_group** group) {
  return MakeGroup(config, group, [](const plait_group_config& fields) {
    return Group::Join(fields, StoreOf(fields));
  });
}

plait_status plait_group_merge(plait_group* parent, const plait_group_config* config,
                               plait_group** group) {
  return MakeTogether(parent, config, group, [](Group& whole, const plait_group_config& fields) {
    return whole.Merge(fields, StoreOf(fields));
  });
}

plait_status plait_group_waiting(const plait_group* group, uint64_t patience_ms, int32_t* count) {
  return Guard([&] {
    NotNull(count, "count");
    *count = GroupOf(group).Waiting(patience_ms);
  });
}

plait_status plait_group_admit(plait_group* parent, uint64_t timeout_ms, plait_group** group) {
  return MakeTogether(parent, nullptr, group, [&](Group& whole, const plait_group_config&) {
    return whole.Admit(timeout_ms);
  });
}

plait_status plait_group_abort(plait_group* group, const char* reason) {
  constexpr size_t kLongestReason = 4096;
  return Guard([&] {
    Group& aborted = GroupOf(group);
    const std::string_view why = OrEmpty(reason).substr(0, kLongestReason);
    aborted.Abort({PLAIT_ERROR_ABORTED, Cat("rank ", aborted.rank(), " aborted the group",
                                            why.empty() ? "" : ": ", why)});
  });
}

void plait_group_destroy(plait_group* group) { Destroy(group); }

int32_t plait_group_rank(const plait_group* group) {
  return group != nullptr ? group->group->rank() : -1;
}

int32_t plait_group_size(const plait_group* group) {
  return group != nullptr ? group->group->size() : -1;
}

const char* plait_group_backend(const plait_group* group) {
  return group != nullptr ? group->group->backend().name().c_str() : "";
}

uint64_t plait_group_capabilities(const plait_group* group) {
  return group != nullptr ? group->group->backend().plugin().capabilities : 0;
}

plait_status plait_group_device(const plait_group* group, const plait_memory_provider* provider,
                                int32_t* device) {
  return Guard([&] { *NotNull(device, "device") = GroupOf(group).DeviceOf(provider); });
}

plait_status plait_group_on_device_failure(plait_group* group,
                                           plait_device_failure_callback callback, void* context) {
  return Guard([&] { GroupOf(group).engine()->OnDeviceFailure(callback, context); });
}

plait_status plait_group_translate(const plait_group* from, int32_t rank, const plait_group* to,
                                   int32_t* translated) {
  return Guard(
      [&] { *NotNull(translated, "translated") = GroupOf(from).Translate(rank, GroupOf(to)); });
}

plait_status plait_group_key(const plait_group* group, uint8_t* key) {
  return Guard([&] { std::ranges::copy(GroupOf(group).Key(), NotNull(key, "key")); });
}

plait_status plait_group_lost_ranks(const plait_group* group, int32_t* ranks, int32_t* count) {
  return Guard([&] {
    const std::vector<int> lost = GroupOf(group).LostRanks();
    NotNull(count, "count");
    *count = static_cast<int32_t>(std::ranges::copy(lost, NotNull(ranks, "ranks")).out - ranks);
  });
}

plait_status plait_group_dump(plait_group* group, const char* directory) {
  return Guard([&] {
    const std::string chosen =
        directory != nullptr ? directory : Environment("PLAIT_TRACE_DIR").value_or("");
    if (chosen.empty()) Fail(PLAIT_ERROR_INVALID, "name a directory, or set PLAIT_TRACE_DIR");
    GroupOf(group).engine()->Dump(chosen);
  });
}
