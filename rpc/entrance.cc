#include "rpc/entrance.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <memory>
#include <utility>

namespace plait::rpc::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kDefaultTimeout = 10min;
// A join cannot be interrupted, and the job may end during one. So it is made of short tries.
constexpr std::chrono::milliseconds kFirstTry = 250ms, kLongestTry = 2s;
// The members on other hosts bring their address to a new store within this time.
constexpr auto kSurvivorsWait = 2s;

bool IsOwnAddress(const std::string& host) {
  addrinfo* found = nullptr;
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  if (getaddrinfo(host.c_str(), "0", &hints, &found) != 0) return false;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> all(found, freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    const int probe = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0) continue;
    const bool binds = bind(probe, found->ai_addr, found->ai_addrlen) == 0;
    close(probe);
    if (binds) return true;
  }
  return false;
}

// A host's own name does not count, though many hosts map it to loopback.
bool NamesLoopback(const std::string& host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

}  // namespace

Entrance::Entrance(GroupConfig config) : config_(std::move(config)) {
  if (config_.store != nullptr || config_.rank != 0 || config_.size != 0) {
    throw Error(PLAIT_ERROR_INVALID,
                "a job whose workers come and go takes no store, rank or size");
  }
  if (config_.name.empty()) config_.name = "rpc";
  if (config_.timeout.count() == 0) config_.timeout = kDefaultTimeout;
  constexpr std::string_view kFile = "file://", kTcp = "tcp://";
  const std::string& url = config_.rendezvous;
  if (url.starts_with(kFile) && url.size() > kFile.size()) {
    presence_.emplace(url.substr(kFile.size()) + ".lock");
    return;
  }
  const size_t colon = url.rfind(':');
  const char* const end = url.data() + url.size();
  uint16_t port = 0;
  if (!url.starts_with(kTcp) || colon <= kTcp.size() ||
      std::from_chars(&url[colon + 1], end, port).ptr != end || port == 0) {
    throw Error(PLAIT_ERROR_INVALID,
                "the rendezvous is \"" + url + "\"; use tcp://HOST:PORT or file://PATH");
  }
  host_ = url.substr(kTcp.size(), colon - kTcp.size());
  if (host_.starts_with('[') && host_.ends_with(']')) host_ = host_.substr(1, host_.size() - 2);
  presence_.emplace(port);
}

Group Entrance::Enter(std::chrono::nanoseconds deadline, const std::function<void()>& while_waiting,
                      bool& is_founder) {
  is_founder = false;
  const bool may_start = host_.empty() || IsOwnAddress(host_);
  for (std::chrono::milliseconds patience = kFirstTry; Deadline() < deadline;
       patience = std::min(2 * patience, kLongestTry)) {
    if (may_start && presence_->HoldIfFirst()) {
      if (Group group = TryStart(is_founder)) return group;
      presence_->Release();
    } else if (Group group = TryJoin(patience)) {
      // Only now, or newcomers that wait for a job which has ended would keep each other waiting.
      presence_->Hold();
      return group;
    }
    if (while_waiting) while_waiting();
  }
  throw Error(PLAIT_ERROR_TIMEOUT, "cannot join the job at " + config_.rendezvous + " within " +
                                       std::to_string(config_.timeout.count()) +
                                       " ms; the last try gave: " + problem_);
}

Group Entrance::TryJoin(std::chrono::milliseconds patience) {
  GroupConfig config = config_;
  config.rank = PLAIT_ANY_RANK;
  config.options += (config.options.empty() ? "" : ",") + std::string("start_timeout_ms=") +
                    std::to_string(patience.count());
  try {
    return Group::Join(config);
  } catch (const Error& error) {
    const plait_status status = error.status();
    const bool may_pass = status == PLAIT_ERROR_TIMEOUT || status == PLAIT_ERROR_PEER_LOST ||
                          status == PLAIT_ERROR_ABORTED || status == PLAIT_ERROR_NOT_MEMBER;
    if (!may_pass) throw;
    problem_ = error.what();
    return Group(nullptr);
  }
}

Group Entrance::TryStart(bool& is_founder) {
  // This host has no member, but others may.
  std::optional<Store> store;
  if (!host_.empty() && !NamesLoopback(host_)) {
    store = Store::Serve(config_.rendezvous);
    if (Group group = TryJoin(kSurvivorsWait)) return group;
  }
  GroupConfig alone = config_;
  alone.size = 1;
  Group group = Group::Create(alone);
  try {
    group.Listen();
  } catch (const Error& error) {
    // They do, and were slow to admit.
    if (!store || error.status() != PLAIT_ERROR_MISMATCH) throw;
    problem_ = error.what();
    return Group(nullptr);
  }
  is_founder = true;
  return group;
}

}  // namespace plait::rpc::detail
