// PyTorch's interface for fault tolerance. The program names the members, by their handles, so they
// need no agreement: they leave their old groups, and create one in the store as a new job would.
#include <c10/util/hash.h>

#include <charconv>
#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/work.h"

namespace plait::pytorch {
namespace {

// A handle is "plait:RANK:ID", with the rank that its backend was made with, and a random id.
constexpr std::string_view kHandlePrefix = "plait:";

}  // namespace

std::string Backend::NewHandle(int rank) {
  std::random_device random;
  return c10::str(kHandlePrefix, rank, ":", std::hex, random(), random(), random());
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
namespace {

int FirstRankOf(const std::string& handle) {
  int rank = -1;
  if (handle.starts_with(kHandlePrefix)) {
    const char* const last = handle.data() + handle.size();
    const char* const end = std::from_chars(handle.data() + kHandlePrefix.size(), last, rank).ptr;
    if (last - end < 2 || *end != ':') rank = -1;
  }
  TORCH_CHECK(rank >= 0, "\"", handle, "\" is not a handle of Plait's; pass what ",
              "get_reconfigure_handle() gives on each member, all of which must run on Plait");
  return rank;
}

// A set goes by the members' first ranks, so that a replacement can take a lost rank's place.
std::vector<std::string> HandlesByRank(const c10d::ReconfigureOptions& options) {
  std::vector<std::string> given = std::visit(
      [](const auto& each) { return std::vector<std::string>(each.begin(), each.end()); },
      options.handles);
  TORCH_CHECK(!given.empty(), "reconfigure needs at least one handle, this rank's own");
  std::vector<std::pair<int, std::string>> sorted;
  for (const std::string& handle : given) sorted.emplace_back(FirstRankOf(handle), handle);
  std::ranges::sort(sorted);
  const auto twice = std::ranges::adjacent_find(sorted);
  TORCH_CHECK(twice == sorted.end(), "handles must be unique, and \"", twice->second,
              "\" is listed twice");
  if (std::holds_alternative<std::vector<std::string>>(options.handles)) return given;
  std::vector<std::string> handles;
  for (const auto& [rank, handle] : sorted) handles.push_back(handle);
  return handles;
}

// The first caller with a uuid leaves a digest of its members, so every rank can refuse at once.
bool ClaimFor(const std::vector<std::string>& handles, c10d::Store& store) {
  const std::string text = c10::sha1(c10::Join(",", handles)).str();
  const std::vector<uint8_t> digest(text.begin(), text.end());
  return store.compareSet("members", std::vector<uint8_t>(), digest) == digest;
}

}  // namespace

WorkPointer Backend::reconfigure(const c10d::ReconfigureOptions& options) {
  const std::vector<std::string> handles = HandlesByRank(options);
  const auto own = std::ranges::find(handles, handle_);
  TORCH_CHECK(own != handles.end(), "this rank's handle, \"", handle_, "\", is not among the ",
              handles.size(), " that were given; only the new group's members call reconfigure");
  const std::chrono::milliseconds timeout = options.timeout.value_or(timeout_);
  TORCH_CHECK(timeout > 0ms, "reconfigure's timeout is ", timeout.count(),
              " ms; use at least 1, or None for the group's");

  const c10::intrusive_ptr<c10d::Store> shared = store();
  TORCH_CHECK(shared, "plait.ddp made this group, which has no store to reconfigure in");
  const auto meeting =
      c10::make_intrusive<c10d::PrefixStore>(c10::str("plait_reconfigure/", options.uuid), shared);
  MutexLock lock(mutex_);
  const bool is_new = used_uuids_.insert(options.uuid).second;
  lock.unlock();
  TORCH_CHECK(is_new, "the uuid ", options.uuid,
              " was already used by this rank; pass a new one for each reconfigure");
  TORCH_CHECK(ClaimFor(handles, *meeting), "the uuid ", options.uuid,
              " was already used with other handles; pass a new one for each reconfigure, and the "
              "same handles, in the same order, on every member");

  // First, so that a rank which waits for this one in the old group fails, and comes too.
  const std::shared_ptr<const Group> failed = Leave();
  Settings settings = settings_;
  settings.timeout = timeout_;
  if (options.timeout) settings.options += c10::str(",start_timeout_ms=", options.timeout->count());
  Adopt(CreateOn(meeting, static_cast<int>(own - handles.begin()), static_cast<int>(handles.size()),
                 settings));
  return CompletedWork();
}
#endif

}  // namespace plait::pytorch
