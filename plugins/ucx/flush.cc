// Waits, as a group closes, for its completed sends to arrive.
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "plugins/ucx/devices.h"
#include "plugins/ucx/transport.h"

namespace plait::ucx {
namespace {

using namespace std::chrono_literals;

// The wait ends when none of the sends has left this host for so long.
constexpr auto kFlushTimeout = 900ms;
// Counting what has yet to leave is slow, and most flushes are over sooner than this.
constexpr auto kQuickFlush = 100ms;

}  // namespace

void* Link::Flush() {
  if (!needs_flush_ || connection_.endpoint() == nullptr || connection_.failure()) return nullptr;
  // With UCX's own flush on TCP, 1.13 ends the process if both ends flush and the connection is
  // reset.
  if (connection_.on_tcp()) {
    owes_flush_ = awaits_flushed_ = true;
    Activate();
    return nullptr;
  }
  void* const request = lib.ucp_ep_flush_nbx(connection_.endpoint(), &kPlain);
  return UCS_PTR_IS_PTR(request) ? request : nullptr;
}

void Transport::Flush() {
  const LogCapture capture;
  std::vector<std::unique_ptr<void, decltype(lib.ucp_request_free)>> requests;
  for (const std::unique_ptr<Link>& link : links_) {
    if (void* request = link ? link->Flush() : nullptr) {
      requests.emplace_back(request, lib.ucp_request_free);
    }
  }
  const auto awaits_flushed = [](const auto& link) { return link && link->awaits_flushed(); };
  Clock::time_point count_at = Clock::now() + kQuickFlush;
  uint64_t unsent = UINT64_MAX;
  while (!requests.empty() || std::ranges::any_of(links_, awaits_flushed)) {
    if (Clock::now() >= count_at) {
      const uint64_t before = std::exchange(unsent, UnsentBytes());
      if (unsent >= before) return;
      count_at = Clock::now() + kFlushTimeout;
    }
    polls_until_all_ = 0;
    if (!requests.empty() &&
        lib.ucp_request_check_status(requests.back().get()) != UCS_INPROGRESS) {
      requests.pop_back();
    } else if (!Poll()) {
      Sleep(1ms);
    }
  }
}

}  // namespace plait::ucx
